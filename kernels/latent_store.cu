// Finishes latent attention's first two products. The second becomes a cache entry: the normed latent, then the
// rotated key. The first is written out, if it is a query of low RANK. A block takes a token; a thread, four values.
//
// Parameters: LATENT, HEAD_SIZE, RANK, ENTRY_BYTES, KV_Q8.
#include "latent.cuh"
#include "linear.cuh"

struct Args {
    Products products;
    Rope rope;
    const float* norm;
    float* low_rank;  // [token][RANK]
    float eps;
    int unused;
};
static_assert(HEAD_SIZE <= 4 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) latent_store(const __grid_constant__ Args a) {
    __shared__ float scratch[32];
    const int token = blockIdx.x, at = 4 * threadIdx.x, position = a.rope.positions[token];
    u8* entry = a.rope.cache + (size_t)a.rope.kv_write[token] * ENTRY_BYTES;
    float v[4] = {}, norm[4] = {}, squares = 0.f;
    if (at < LATENT) load_four(norm, a.norm + at);
    await_previous_kernel();
    admit_next_kernel();

    if (at < HEAD_SIZE) a.products.load(v, token, 1, at);
    for (int column = at; column < RANK; column += 4 * THREADS) {
        float q[4];
        a.products.load(q, token, 0, column);
        store_four(a.low_rank + (size_t)token * RANK + column, q);
    }
    if (at < LATENT) {
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i];
    } else if (at < HEAD_SIZE) {
        rotate_four(v, a.rope.angles, position, at - LATENT);
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / LATENT + a.eps);
    UNROLL for (int i = 0; i < 4; i++) v[i] = clamp_to_half(at < LATENT ? v[i] * factor * norm[i] : v[i]);

    if (KV_Q8) {
        const float top = warp_max<8>(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
        const float scale = top / 127.f, inverse = scale > 0.f ? 1.f / scale : 0.f;
        u32 word = 0;
        UNROLL for (int i = 0; i < 4; i++) word |= (__float2int_rn(v[i] * inverse) & 255u) << 8 * i;
        if (at < HEAD_SIZE) *(u32*)(entry + at) = word;
        if (at < HEAD_SIZE && at % 32 == 0) ((u16*)(entry + HEAD_SIZE))[at / 32] = pack_halves(scale, 0.f);
    } else if (at < HEAD_SIZE) {
        *(uint2*)(entry + 2 * at) = make_uint2(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]));
    }
}
