// The part of the chunked form that needs no state: the ChunkCoefficients of a chunk (x), for the heads of a key head (y).
// Chunks are cut from all rows, whatever their sequence; rows of different runs have links of zero.
#include "delta_net/delta_mma.cuh"

struct Shared {
    PaddedDirections rows[CHUNK];
    float overlaps[2][CHUNK][CHUNK + 4];  // of each row's QUERY or KEY with each row's key
    Gates rates[WARPS][CHUNK];
    int runs[CHUNK];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WARPS == 4 && CHUNK == 32);

__forceinline__ void store_split(u16 (&to)[2][CHUNK], float value) {
    u32 high, low;
    split_pair(value, 0.f, high, low);
    to[HIGH][threadIdx.x % 32] = high, to[LOW][threadIdx.x % 32] = low;
}

// A lane finds its row's column of the inverse of 1 + strength * overlaps, by substitution. The decays only
// scale its entries, so they come in afterwards, as running products that cannot overflow or cancel.
__forceinline__ void solve(const Args& a, Shared& s, int first, int head, int run) {
    const int lane = threadIdx.x % 32;
    Gates* rates = s.rates[threadIdx.x / 32];
    const Gates own = run >= 0 ? a.gates[(first + lane) * VALUE_HEADS + head] : Gates{0.f, 0.f};
    __syncwarp();
    rates[lane] = own;
    __syncwarp();
    float column[CHUNK], left = 1.f, share = 1.f;
    UNROLL for (int i = 0; i < CHUNK; i++) {
        const bool same_run = s.runs[i] == run, linked = same_run && i >= lane;
        const float decay = same_run ? expf(rates[i].log_decay) : 1.f;
        if (i <= lane) left *= decay;
        else share *= decay;
        float sum = 0.f;
        UNROLL for (int j = 0; j < i; j++) sum += s.overlaps[KEY][i][j] * column[j];
        column[i] = i == lane ? 1.f : linked ? -rates[i].strength * sum : 0.f;
        if (s.runs[i] < 0) continue;
        ChunkCoefficients& links = a.coefficients[(first + i) * VALUE_HEADS + head];
        store_split(links.solve, linked ? share * column[i] * own.strength : 0.f);
        store_split(links.read, linked ? share * s.overlaps[QUERY][i][lane] : 0.f);
    }
    if (run < 0) return;
    ChunkCoefficients& links = a.coefficients[(first + lane) * VALUE_HEADS + head];
    links.left = left, links.kept = share;
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_solve(const __grid_constant__ Args a) {
    Shared& s = *(Shared*)dynamic_shared();
    const int first = blockIdx.x * CHUNK, warp = threadIdx.x / 32, row = first + threadIdx.x % 32;
    const Span span = Span::of_row(a, min(row, a.rows - 1));
    const int run = span.chunked && row < span.tree ? span.first : -1;
    await_previous_kernel();
    allow_next_kernel();
    if (!__ballot_sync(FULL_MASK, run >= 0)) return;

    constexpr int BYTES = sizeof(NormedQK), PITCH = sizeof(PaddedDirections);
    stage_rows<BYTES>(s.rows, a.normed_qk + blockIdx.y, KEY_HEADS * BYTES, first, 0, a.rows);
    cp_async_commit();
    if (warp == 0) s.runs[threadIdx.x] = run;
    cp_async_wait<0>();
    __syncthreads();
    const int which = warp / 2, top = warp % 2 * 16;
    Sums<CHUNK> overlaps = {};
    const Operand<KEY_DIM> directions(s.rows[top].halves[which][HIGH], PITCH);
    directions.multiply<false>(overlaps, s.rows[0].halves[KEY][HIGH], PITCH);
    overlaps.each([&](float cell, int i, int j) {  // another run's NaN must not get in
        s.overlaps[which][top + i][j] = s.runs[top + i] == s.runs[j] ? cell : 0.f;
    });
    __syncthreads();
    for (int head = blockIdx.y + warp * KEY_HEADS; head < VALUE_HEADS; head += WARPS * KEY_HEADS)
        solve(a, s, first, head, run);
}
