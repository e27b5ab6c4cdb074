// Finishes latent attention's first two products. The second becomes a cache entry: the normed latent, then the
// rotated key. The first is written out, if it is a query of low Q_LORA_RANK. A block takes a token; a thread, four values.
//
// Parameters: KV_LORA_RANK, HEAD_DIM, Q_LORA_RANK, ENTRY_BYTES, KV_Q8.
#include "mla/mla.cuh"
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;
    Rope rope;
    const float* norm_weight;  // [KV_LORA_RANK]
    float* q_lora;             // [token][Q_LORA_RANK]
    float eps;
    int padding;
};
static_assert(HEAD_DIM <= 4 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) mla_store(const __grid_constant__ Args a) {
    __shared__ float scratch[32];
    const int token = blockIdx.x, at = 4 * threadIdx.x, position = a.rope.positions[token];
    u8* entry = a.rope.kv_cache + (size_t)a.rope.slot_mapping[token] * ENTRY_BYTES;
    float v[4] = {}, norm[4] = {}, squares = 0.f;
    if (at < KV_LORA_RANK) load_float4(norm, a.norm_weight + at);
    await_previous_kernel();
    allow_next_kernel();

    if (at < HEAD_DIM) load_results(v, a.results, token, 1, at);
    for (int column = at; column < Q_LORA_RANK; column += 4 * THREADS) {
        float q[4];
        load_results(q, a.results, token, 0, column);
        store_float4(a.q_lora + (size_t)token * Q_LORA_RANK + column, q);
    }
    if (at < KV_LORA_RANK) {
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i];
    } else if (at < HEAD_DIM) {
        rotate_four(v, a.rope.cos_sin, position, at - KV_LORA_RANK);
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / KV_LORA_RANK + a.eps);
    UNROLL for (int i = 0; i < 4; i++) v[i] = clamp_to_f16(at < KV_LORA_RANK ? v[i] * factor * norm[i] : v[i]);

    if (KV_Q8) {
        const float top = warp_max<8>(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
        const float scale = top / 127.f, inverse = scale > 0.f ? 1.f / scale : 0.f;
        u32 word = 0;
        UNROLL for (int i = 0; i < 4; i++) word |= (__float2int_rn(v[i] * inverse) & 255u) << 8 * i;
        if (at < HEAD_DIM) *(u32*)(entry + at) = word;
        if (at < HEAD_DIM && at % 32 == 0) ((u16*)(entry + HEAD_DIM))[at / 32] = pack_f16x2(scale, 0.f);
    } else if (at < HEAD_DIM) {
        *(uint2*)(entry + 2 * at) = make_uint2(pack_f16x2(v[0], v[1]), pack_f16x2(v[2], v[3]));
    }
}
