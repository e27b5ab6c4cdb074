// Rotates the indexer's queries, and converts them to FP16 for index_score. A thread takes four
// values (x) of one token (y).
//
// Parameters: HEADS, HEAD_DIM, and those of index_rope.cuh.
#include "indexer/index_rope.cuh"

struct Args {
    const float* q;         // [token][HEADS][HEAD_DIM]
    const float2* cos_sin;  // [token][ROPE_PAIRS]
    u16* out;               // FP16, in the shape of q
};

extern "C" __global__ void __launch_bounds__(THREADS)
    index_query(const __grid_constant__ Args args) {
    const int index = 4 * (blockIdx.x * THREADS + threadIdx.x);
    const int token = blockIdx.y;
    await_previous_kernel();
    allow_next_kernel();
    if (index >= HEADS * HEAD_DIM) {
        return;
    }
    const size_t head = ((size_t)token * HEADS + index / HEAD_DIM) * HEAD_DIM;
    const float2* cos_sin = args.cos_sin + token * ROPE_PAIRS;
    store_rotated((u8*)(args.out + head), args.q + head, index % HEAD_DIM, cos_sin);
}
