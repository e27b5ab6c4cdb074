// The epilogue of MLA's first projections. Number KV_MATRIX becomes a cache entry: the normed
// latent, then the rotated key. With Q_LORA_RANK, the first is a low-rank query, and is written
// out. A block takes a token, and a thread takes four values.
//
// Parameters: KV_LORA_RANK, HEAD_DIM, Q_LORA_RANK, KV_MATRIX, ENTRY_BYTES, KV_Q8.
#include "gemm/linear.cuh"
#include "mla/mla.cuh"

struct Args {
    GemmResults results;
    Rope rope;
    const float* norm_weight;  // [KV_LORA_RANK]
    float* q_lora;             // [token][Q_LORA_RANK]
    float eps;
    int padding;
};

static_assert(HEAD_DIM <= 4 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) mla_store(const __grid_constant__ Args args) {
    __shared__ float scratch[WARP_SIZE];
    const int token = blockIdx.x;
    const int dim = 4 * threadIdx.x;
    u8* entry = entry_to_write(args.rope, args.rope.slot_mapping[token], ENTRY_BYTES);
    float norm_weights[4] = {};
    if (dim < KV_LORA_RANK) {
        load_float4(norm_weights, args.norm_weight + dim);
    }
    await_previous_kernel();
    allow_next_kernel();

    float values[4] = {};
    if (dim < HEAD_DIM) {
        load_results(values, args.results, token, KV_MATRIX, dim);
    }
    for (int column = dim; column < Q_LORA_RANK; column += 4 * THREADS) {
        float q[4];
        load_results(q, args.results, token, MATRIX_Q, column);
        store_float4(args.q_lora + (size_t)token * Q_LORA_RANK + column, q);
    }

    float sum_squares = 0.f;
    if (dim < KV_LORA_RANK) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
        }
    } else if (dim < HEAD_DIM) {
        rotate_four(values, args.rope.cos_sin, token, dim - KV_LORA_RANK);
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / KV_LORA_RANK + args.eps);
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        const float value = dim < KV_LORA_RANK ? values[i] * inv_rms * norm_weights[i] : values[i];
        values[i] = clamp_to_f16(value);
    }
    store_kv<KV_Q8, HEAD_DIM>(entry, dim, values, dim < HEAD_DIM);
}
