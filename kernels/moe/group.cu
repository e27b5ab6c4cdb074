// Sorts the top-k ids that fall in a range of experts into tiles, in order of expert. Each tile has
// one expert, and is padded to `tile_size`. It runs as one block.
//
// The order within an expert is left to chance, because it changes no result.
#include "common.cuh"

struct Args {
    const int* topk_ids;    // [row][top_k]
    int* sorted_positions;  // [row][top_k]: an index into `sorted_rows`, or -1
    int* sorted_rows;       // [tile][tile_size]: a row of the batch, or -1 for padding
    int* tile_experts;      // [tile]; -1 past the last tile
    int num_ids;            // rows * top_k
    int top_k;
    int first_expert;
    int num_experts;  // in the range; at most THREADS
    int num_tiles;
    int tile_size;
};

extern "C" __global__ void __launch_bounds__(THREADS) group(const __grid_constant__ Args args) {
    // These are by expert, counting from `first_expert`.
    __shared__ int counts[THREADS];
    __shared__ int tiles[THREADS];
    __shared__ int starts[THREADS];
    counts[threadIdx.x] = 0;
    await_previous_kernel();
    allow_next_kernel();
    for (int i = threadIdx.x; i < args.num_tiles * args.tile_size; i += THREADS) {
        args.sorted_rows[i] = -1;
    }
    for (int i = threadIdx.x; i < args.num_tiles; i += THREADS) {
        args.tile_experts[i] = -1;
    }
    __syncthreads();

    // Give each id a position among those of its expert. Experts below the range wrap around.
    #pragma unroll 4
    for (int i = threadIdx.x; i < args.num_ids; i += THREADS) {
        const u32 expert = args.topk_ids[i] - args.first_expert;
        args.sorted_positions[i] = expert < args.num_experts ? atomicAdd(counts + expert, 1) : -1;
    }
    __syncthreads();

    // A thread takes an expert, and finds where its tiles start.
    tiles[threadIdx.x] = ceil_div(counts[threadIdx.x], args.tile_size);
    __syncthreads();
    if (tiles[threadIdx.x] != 0) {
        int first_tile = 0;
        #pragma unroll 8
        for (int i = 0; i < threadIdx.x; i++) {
            first_tile += tiles[i];
        }
        for (int i = 0; i < tiles[threadIdx.x]; i++) {
            args.tile_experts[first_tile + i] = args.first_expert + threadIdx.x;
        }
        starts[threadIdx.x] = first_tile * args.tile_size;
    }
    __syncthreads();

    #pragma unroll 4
    for (int i = threadIdx.x; i < args.num_ids; i += THREADS) {
        const u32 expert = args.topk_ids[i] - args.first_expert;
        if (expert < args.num_experts) {
            const int row = i / args.top_k;
            const int position = starts[expert] + args.sorted_positions[i];
            args.sorted_positions[i] = position;
            args.sorted_rows[position] = row;
        }
    }
}
