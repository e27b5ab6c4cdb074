// The sequential part of the chunked form: carries a memory through a run, CHUNK rows a step.
// A block takes some columns of a head, for each long run in turn. A warp keeps 16 of them in registers, as
// [value][key], so that each product's sums are laid out as the next one's left side.
//
// Parameters: STAGES, of chunks in shared memory.
#include "delta_net/delta_mma.cuh"

constexpr int COLUMNS = 16 * WARPS, HEAD_BLOCKS = VALUE_DIM / COLUMNS;

struct Stage {
    PaddedDirections rows[CHUNK];
    ChunkCoefficients links[CHUNK];
    float v[CHUNK][COLUMNS + 4];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

__forceinline__ void fetch(const Args& a, const Span& span, Stage& to, int first) {
    constexpr int DIRECTIONS = sizeof(NormedQK), LINKS = sizeof(ChunkCoefficients);
    const int head = blockIdx.x / HEAD_BLOCKS, begin = span.first, end = span.tree;
    if (first < end) {
        stage_rows<DIRECTIONS>(to.rows, a.normed_qk + head % KEY_HEADS, KEY_HEADS * DIRECTIONS, first, begin, end);
        stage_rows<LINKS>(to.links, a.coefficients + head, VALUE_HEADS * LINKS, first, begin, end);
        stage_rows<4 * COLUMNS>(to.v, a.out + blockIdx.x * COLUMNS, 4 * VALUES, first, begin, end);
    }
    cp_async_commit();
}

// Rows outside the run are all zeros, and so add nothing.
__forceinline__ void advance(const Args& a, const Span& span, Sums<KEY_DIM>& memory, const Stage& s, int first) {
    constexpr int PITCH = sizeof(PaddedDirections);
    const int own = threadIdx.x / 32 * 16;
    Sums<CHUNK> errors = {}, results = {}, corrections = {};
    const Operand<KEY_DIM> before(memory);
    before.multiply<false>(errors, s.rows[0].halves[KEY][HIGH], PITCH);
    before.multiply<false>(results, s.rows[0].halves[QUERY][HIGH], PITCH);
    errors.each([&](float& cell, int value, int row) { cell = s.v[row][own + value] - s.links[row].left * cell; });
    results.each([&](float& cell, int, int row) { cell *= s.links[row].left; });
    Operand<CHUNK>(errors).multiply<false>(corrections, s.links[0].solve[HIGH], sizeof(ChunkCoefficients));
    Operand<CHUNK>(corrections).multiply<false>(results, s.links[0].read[HIGH], sizeof(ChunkCoefficients));

    const float left = s.links[min(CHUNK, span.tree - first) - 1].left;
    memory.each([&](float& cell, int, int) { cell *= left; });
    corrections.each([&](float& cell, int, int row) { cell *= s.links[row].kept; });
    Operand<CHUNK>(corrections).multiply<true>(memory, s.rows[0].halves[KEY][HIGH], PITCH);

    float* out = a.out + (size_t)first * VALUES + blockIdx.x * COLUMNS + own;
    results.each([&](float cell, int value, int row) {
        if (first + row >= span.first && first + row < span.tree) out[row * VALUES + value] = cell;
    });
}

__forceinline__ void carry(const Args& a, const Span& span) {
    Stage* stages = (Stage*)dynamic_shared();
    const int begin = span.first / CHUNK, own = blockIdx.x % HEAD_BLOCKS * COLUMNS + threadIdx.x / 32 * 16;
    _Pragma("unroll 1") for (int chunk = begin; chunk < begin + STAGES - 1; chunk++)
        fetch(a, span, stages[chunk % STAGES], chunk * CHUNK);
    auto& stored = span.state->memory[blockIdx.x / HEAD_BLOCKS];
    Sums<KEY_DIM> memory = {};
    if (!span.fresh) memory.each([&](float& cell, int value, int key) { cell = stored[key][own + value]; });
    _Pragma("unroll 1") for (int chunk = begin; chunk * CHUNK < span.tree; chunk++) {
        const int ahead = chunk + STAGES - 1;
        fetch(a, span, stages[ahead % STAGES], ahead * CHUNK);
        cp_async_wait<STAGES - 1>();
        __syncthreads();
        advance(a, span, memory, stages[chunk % STAGES], chunk * CHUNK);
        __syncthreads();
    }
    memory.each([&](float cell, int value, int key) { stored[key][own + value] = cell; });
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_carry(const __grid_constant__ Args a) {
    await_previous_kernel();
    allow_next_kernel();
    for (int first = 0; first < a.num_sequences; first += 32) {
        const int sequence = first + threadIdx.x % 32;
        u32 chunked = __ballot_sync(FULL_MASK, sequence < a.num_sequences && Span(a, sequence).chunked);
        for (; chunked; chunked &= chunked - 1) carry(a, Span(a, first + __ffs(chunked) - 1));
    }
}
