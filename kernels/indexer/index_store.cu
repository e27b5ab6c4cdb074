// The epilogue of the indexer's two projections of its layer's input. The first becomes an FP16
// cache entry, after a LayerNorm and RoPE. The second is the heads' weights.
// A block is one warp and takes a token, and a thread takes four values.
//
// Parameters: HEADS, HEAD_DIM, and those of index_rope.cuh.
#include "gemm/linear.cuh"
#include "indexer/index_rope.cuh"

struct Args {
    GemmResults results;
    const float2* cos_sin;    // [token][ROPE_PAIRS]
    const int* slot_mapping;  // [token]
    u8* cache;
    long long page_bytes;
    const float* norm_weight;  // [HEAD_DIM]
    const float* norm_bias;    // [HEAD_DIM]
    float* head_weights;       // [token][HEADS]
    float eps;
    int padding;
};

enum { MATRIX_KEY, MATRIX_HEAD_WEIGHTS };

static_assert(THREADS == WARP_SIZE && HEAD_DIM <= 4 * THREADS && HEADS <= 4 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS)
    index_store(const __grid_constant__ Args args) {
    __shared__ float normed[HEAD_DIM];
    const int token = blockIdx.x;
    const int first = 4 * threadIdx.x;
    const bool has_values = first < HEAD_DIM;
    u8* entry = args.cache + entry_offset(args.slot_mapping[token], args.page_bytes, 2 * HEAD_DIM);
    float weights[4] = {};
    float biases[4] = {};
    if (has_values) {
        load_float4(weights, args.norm_weight + first);
        load_float4(biases, args.norm_bias + first);
    }
    await_previous_kernel();
    allow_next_kernel();

    float values[4] = {};
    if (has_values) {
        load_results(values, args.results, token, MATRIX_KEY, first);
    }
    if (first < HEADS) {
        float head_weights[4];
        load_results(head_weights, args.results, token, MATRIX_HEAD_WEIGHTS, first);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + i < HEADS) {
                args.head_weights[token * HEADS + first + i] = head_weights[i];
            }
        }
    }

    const float mean = warp_sum(values[0] + values[1] + values[2] + values[3]) / HEAD_DIM;
    float sum_squares = 0.f;
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = has_values ? values[i] - mean : 0.f;
        sum_squares += values[i] * values[i];
    }
    const float inv_std = rsqrtf(warp_sum(sum_squares) / HEAD_DIM + args.eps);
    if (has_values) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            normed[first + i] = values[i] * inv_std * weights[i] + biases[i];
        }
    }
    __syncwarp();
    if (has_values) {
        store_rotated(entry, normed, first, args.cos_sin + token * ROPE_PAIRS);
    }
}
