// Deals the picks of a range of experts into tiles, each of one expert, in order of expert. One block.
// Their order within an expert is left to chance, as it changes no result.
#include "common.cuh"

struct Args {
    const int* picks;
    int* spots;         // [pick]: where it is among the tiles, or -1
    int* sources;       // [tile][tile_size]: the pick's row, or -1
    int* tile_experts;  // [tile]; -1 past the last
    int count, used, first_expert, experts, tiles, tile_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) group(const __grid_constant__ Args a) {
    __shared__ int counts[THREADS], tiles[THREADS], starts[THREADS];
    counts[threadIdx.x] = 0;
    await_previous_kernel();
    admit_next_kernel();
    for (int i = threadIdx.x; i < a.tiles * a.tile_size; i += THREADS) a.sources[i] = -1;
    for (int i = threadIdx.x; i < a.tiles; i += THREADS) a.tile_experts[i] = -1;
    __syncthreads();
    _Pragma("unroll 4") for (int i = threadIdx.x; i < a.count; i += THREADS) {
        const u32 own = a.picks[i] - a.first_expert;
        a.spots[i] = own < a.experts ? atomicAdd(counts + own, 1) : -1;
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
    _Pragma("unroll 4") for (int i = threadIdx.x; i < a.count; i += THREADS) {
        const u32 own = a.picks[i] - a.first_expert;
        if (own < a.experts) a.sources[a.spots[i] += starts[own]] = i / a.used;
    }
}
