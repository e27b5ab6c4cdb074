// Deals the picks of a range of experts into tiles, each of one expert, in order of expert. One block.
// Their order within an expert is left to chance, as it changes no result.
#include "common.cuh"

struct Args {
    const int* topk_ids;    // [row][top_k]
    int* sorted_positions;  // [row][top_k]: an index into `sorted_rows`, or -1
    int* sorted_rows;       // [tile][tile_size]: a row of the batch, or -1 for padding
    int* tile_experts;      // [tile]; -1 past the last tile
    int num_ids;            // rows * top_k
    int top_k;
    int first_expert;
    int num_experts;        // in the range; at most THREADS
    int num_tiles;
    int tile_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) group(const __grid_constant__ Args a) {
    __shared__ int counts[THREADS], tiles[THREADS], starts[THREADS];
    counts[threadIdx.x] = 0;
    await_previous_kernel();
    allow_next_kernel();
    for (int i = threadIdx.x; i < a.num_tiles * a.tile_size; i += THREADS) a.sorted_rows[i] = -1;
    for (int i = threadIdx.x; i < a.num_tiles; i += THREADS) a.tile_experts[i] = -1;
    __syncthreads();
    _Pragma("unroll 4") for (int i = threadIdx.x; i < a.num_ids; i += THREADS) {
        const u32 own = a.topk_ids[i] - a.first_expert;
        a.sorted_positions[i] = own < a.num_experts ? atomicAdd(counts + own, 1) : -1;
    }
    __syncthreads();
    tiles[threadIdx.x] = ceil_div(counts[threadIdx.x], a.tile_size);
    __syncthreads();
    if (tiles[threadIdx.x]) {
        int start = 0;
        _Pragma("unroll 8") for (int i = 0; i < threadIdx.x; i++) start += tiles[i];
        for (int i = 0; i < tiles[threadIdx.x]; i++) a.tile_experts[start + i] = a.first_expert + threadIdx.x;
        starts[threadIdx.x] = start * a.tile_size;
    }
    __syncthreads();
    _Pragma("unroll 4") for (int i = threadIdx.x; i < a.num_ids; i += THREADS) {
        const u32 own = a.topk_ids[i] - a.first_expert;
        if (own < a.num_experts) a.sorted_rows[a.sorted_positions[i] += starts[own]] = i / a.top_k;
    }
}
