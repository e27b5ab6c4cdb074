// Norms the heads of a token's query, and the one head that is its key and value. Then it rotates
// their last ROPE_DIM values in neighbouring pairs. The query changes in place, and the other head
// goes to the cache. A block takes a token (x) and a head (y), and a thread takes four values.
//
// Parameters: HEAD_DIM, ROPE_DIM, KV_Q8, ENTRY_BYTES.
#include "attention/kv.cuh"

struct Args {
    Rope rope;
    float* q;                     // [token][gridDim.y - 1][HEAD_DIM]
    const float* kv;              // [token][HEAD_DIM]
    const float* kv_norm_weight;  // [HEAD_DIM]. The query's norm has no weight.
    float eps;
    int padding;
};

constexpr int ROPE_START = HEAD_DIM - ROPE_DIM;

static_assert(HEAD_DIM <= 4 * THREADS && ROPE_START % 4 == 0);

extern "C" __global__ void __launch_bounds__(THREADS)
    shared_kv_heads(const __grid_constant__ Args args) {
    __shared__ float scratch[WARP_SIZE];
    const size_t token = blockIdx.x;
    const int q_heads = gridDim.y - 1;
    const bool is_kv = blockIdx.y == q_heads;
    const int dim = 4 * threadIdx.x;
    const bool active = dim < HEAD_DIM;
    float* q = args.q + (token * q_heads + blockIdx.y) * HEAD_DIM + dim;
    float weights[4] = {1.f, 1.f, 1.f, 1.f};
    if (is_kv && active) {
        load_float4(weights, args.kv_norm_weight + dim);
    }
    await_previous_kernel();
    allow_next_kernel();

    float values[4] = {};
    if (active) {
        load_float4(values, is_kv ? args.kv + token * HEAD_DIM + dim : q);
    }
    float sum_squares = 0.f;
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        sum_squares += values[i] * values[i];
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / HEAD_DIM + args.eps);

    #pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 pair =
            make_float2(values[i] * inv_rms * weights[i], values[i + 1] * inv_rms * weights[i + 1]);
        if (active && dim >= ROPE_START) {
            pair = rotate(pair, args.rope.cos_sin[(token * ROPE_DIM + dim + i - ROPE_START) / 2]);
        }
        values[i] = clamp_to_f16(pair.x);
        values[i + 1] = clamp_to_f16(pair.y);
    }
    if (is_kv) {
        u8* entry = entry_to_write(args.rope, args.rope.slot_mapping[token], ENTRY_BYTES);
        store_kv<KV_Q8, HEAD_DIM>(entry, dim, values, active);
    } else if (active) {
        store_float4(q, values);
    }
}
