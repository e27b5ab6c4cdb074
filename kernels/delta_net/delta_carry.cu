// The sequential part of the chunked form. It carries a state through a run, CHUNK rows a step.
//
// A block takes some columns of a head, for each long run in turn. A warp keeps 16 of them in
// registers, transposed to [value][key], so that each product's results are laid out as the next
// one's left operand.
//
// Parameters: STAGES, the number of chunks in shared memory.
#include "delta_net/delta_mma.cuh"

constexpr int BLOCK_COLUMNS = 16 * WARPS;
constexpr int HEAD_BLOCKS = VALUE_DIM / BLOCK_COLUMNS;

struct Stage {
    PaddedQK qk[CHUNK];
    ChunkCoefficients coefficients[CHUNK];
    float v[CHUNK][BLOCK_COLUMNS + 4];
};

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

// Starts the block's copy of a chunk. It commits a group even past the run's end, so that the
// number of groups in flight is constant.
__forceinline__ void copy_chunk(const Args& args, const Span& span, Stage& stage, int first_row) {
    constexpr int QK_BYTES = sizeof(NormedQK);
    constexpr int COEFFICIENT_BYTES = sizeof(ChunkCoefficients);
    const int head = blockIdx.x / HEAD_BLOCKS;
    const int begin = span.begin;
    const int end = span.tree_begin;
    if (first_row < end) {
        copy_chunk_rows<QK_BYTES>(stage.qk, args.normed_qk + key_head_of(head),
                                  KEY_HEADS * QK_BYTES, first_row, begin, end);
        copy_chunk_rows<COEFFICIENT_BYTES>(stage.coefficients, args.coefficients + head,
                                           VALUE_HEADS * COEFFICIENT_BYTES, first_row, begin, end);
        copy_chunk_rows<4 * BLOCK_COLUMNS>(stage.v, args.out + blockIdx.x * BLOCK_COLUMNS,
                                           4 * VALUES, first_row, begin, end);
    }
    cp_async_commit();
}

// Takes the state through one chunk, and writes that chunk's outputs. Rows outside the run are all
// zeros, and so add nothing.
__forceinline__ void advance(const Args& args, const Span& span, Accumulators<KEY_DIM>& state,
                             const Stage& stage, int first_row) {
    constexpr int QK_PITCH = sizeof(PaddedQK);
    constexpr int COEFFICIENT_PITCH = sizeof(ChunkCoefficients);
    const int warp_column = threadIdx.x / WARP_SIZE * 16;
    const auto& coefficients = stage.coefficients;

    // All three are [value][row of the chunk].
    Accumulators<CHUNK> errors = {};
    Accumulators<CHUNK> outputs = {};
    Accumulators<CHUNK> deltas = {};

    // Read the state as it is at the chunk's start, with every row's k and q.
    const LeftOperand<KEY_DIM> first_state(state);
    first_state.multiply<false>(errors, stage.qk[0].parts[KEY][HIGH], QK_PITCH);
    first_state.multiply<false>(outputs, stage.qk[0].parts[QUERY][HIGH], QK_PITCH);
    errors.for_each([&](float& cell, int value, int row) {
        cell = stage.v[row][warp_column + value] - coefficients[row].decay_from_start * cell;
    });
    outputs.for_each(
        [&](float& cell, int, int row) { cell *= coefficients[row].decay_from_start; });

    // Add what the chunk's rows do to each other.
    LeftOperand<CHUNK>(errors).multiply<false>(deltas, coefficients[0].delta_from_errors[HIGH],
                                               COEFFICIENT_PITCH);
    LeftOperand<CHUNK>(deltas).multiply<false>(outputs, coefficients[0].output_from_deltas[HIGH],
                                               COEFFICIENT_PITCH);

    // Move the state to the chunk's end.
    const int last_row = min(CHUNK, span.tree_begin - first_row) - 1;
    const float chunk_decay = coefficients[last_row].decay_from_start;
    state.for_each([&](float& cell, int, int) { cell *= chunk_decay; });
    deltas.for_each([&](float& cell, int, int row) { cell *= coefficients[row].decay_to_end; });
    LeftOperand<CHUNK>(deltas).multiply<true>(state, stage.qk[0].parts[KEY][HIGH], QK_PITCH);

    float* out = args.out + (size_t)first_row * VALUES + blockIdx.x * BLOCK_COLUMNS + warp_column;
    outputs.for_each([&](float cell, int value, int row) {
        if (first_row + row >= span.begin && first_row + row < span.tree_begin) {
            out[row * VALUES + value] = cell;
        }
    });
}

// Loads the block's columns of a sequence's state, takes them through its run, and stores them.
__forceinline__ void carry_run(const Args& args, const Span& span) {
    Stage* stages = (Stage*)dynamic_shared();
    const int first_chunk = span.begin / CHUNK;
    const int warp_column = blockIdx.x % HEAD_BLOCKS * BLOCK_COLUMNS + threadIdx.x / WARP_SIZE * 16;
    #pragma unroll 1
    for (int chunk = first_chunk; chunk < first_chunk + STAGES - 1; chunk++) {
        copy_chunk(args, span, stages[chunk % STAGES], chunk * CHUNK);
    }

    auto& stored = span.state->ssm[blockIdx.x / HEAD_BLOCKS];
    Accumulators<KEY_DIM> state = {};
    if (!span.fresh) {
        state.for_each(
            [&](float& cell, int value, int key) { cell = stored[key][warp_column + value]; });
    }

    #pragma unroll 1
    for (int chunk = first_chunk; chunk * CHUNK < span.tree_begin; chunk++) {
        const int chunk_ahead = chunk + STAGES - 1;
        copy_chunk(args, span, stages[chunk_ahead % STAGES], chunk_ahead * CHUNK);
        cp_async_wait<STAGES - 1>();
        __syncthreads();
        advance(args, span, state, stages[chunk % STAGES], chunk * CHUNK);
        __syncthreads();
    }
    state.for_each(
        [&](float cell, int value, int key) { stored[key][warp_column + value] = cell; });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_carry(const __grid_constant__ Args args) {
    await_previous_kernel();
    allow_next_kernel();
    // Every warp finds the same chunked runs, among 32 sequences at a time.
    for (int first = 0; first < args.num_sequences; first += WARP_SIZE) {
        const int sequence = first + threadIdx.x % WARP_SIZE;
        const bool chunked = sequence < args.num_sequences && Span(args, sequence).chunked;
        for (u32 runs = __ballot_sync(FULL_MASK, chunked); runs != 0; runs &= runs - 1) {
            carry_run(args, Span(args, first + __ffs(runs) - 1));
        }
    }
}
