// Finishes the products of q, k and v: norms and rotates q and k, writes q out, and k and v to the cache.
// A warp takes one head (x) of one token (y); a lane takes four values at a time.
// If GATED, each head of q is followed by as many gates, whose sigmoids further warps write out.
//
// Parameters: HEADS, KV_HEADS, HEAD_DIM, ROPE_DIM, ROPE_NEOX, ENTRY_BYTES, KV_Q8, GATED.
#include "attention/kv.cuh"
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;              // of q, k and v
    Rope rope;
    const float* qk_norm_weights[2];  // [HEAD_DIM] for q and for k, or null
    float* q;                         // [tokens][HEADS][HEAD_DIM]
    float eps;
    int padding;
    float* gates;                     // [tokens][HEADS][HEAD_DIM], only if GATED
};

constexpr int ROUNDS = ceil_div(HEAD_DIM, 128), ALL_HEADS = HEADS + 2 * KV_HEADS;

__forceinline__ float rotated(const float* head, int i, const float2* angles) {
    if (ROPE_DIM < HEAD_DIM && i >= ROPE_DIM) return head[i];
    constexpr int APART = ROPE_NEOX ? ROPE_DIM / 2 : 1;
    const bool second = i / APART % 2;
    const int first = second ? i - APART : i;
    const float2 pair = rotate(make_float2(head[first], head[first + APART]), angles[ROPE_NEOX ? first : first / 2]);
    return second ? pair.y : pair.x;
}

// `at` counts values within the entry. The whole warp calls this.
__forceinline__ void store_kv(u8* entry, int at, const float (&v)[4], bool inside) {
    if (KV_Q8) {
        const float top = warp_max<8>(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
        const float scale = top / 127.f, inverse = scale > 0.f ? 1.f / scale : 0.f;
        u32 word = 0;
        UNROLL for (int i = 0; i < 4; i++) word |= (__float2int_rn(v[i] * inverse) & 255u) << 8 * i;
        if (inside) *(u32*)(entry + at) = word;
        if (inside && at % 32 == 0) ((u16*)(entry + 2 * KV_HEADS * HEAD_DIM))[at / 32] = pack_f16x2(scale, 0.f);
    } else if (inside) {
        *(uint2*)(entry + 2 * at) = make_uint2(pack_f16x2(v[0], v[1]), pack_f16x2(v[2], v[3]));
    }
}

__forceinline__ void store_gates(const Args& a, int token, int number) {
    for (int at = threadIdx.x % 32 * 4; at < HEAD_DIM; at += 128) {
        float v[4];
        load_results(v, a.results, token, 0, (2 * number + 1) * HEAD_DIM + at);
        UNROLL for (int i = 0; i < 4; i++) v[i] = 1.f / (1.f + fast_exp2(-LOG2_E * v[i]));
        store_float4(a.gates + ((size_t)token * HEADS + number) * HEAD_DIM + at, v);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) rope_store(const __grid_constant__ Args a) {
    __shared__ __align__(16) float heads[THREADS / 32][HEAD_DIM];
    const int lane = threadIdx.x % 32, index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, token = blockIdx.y;
    const float2* angles = a.rope.cos_sin + a.rope.positions[token] * (ROPE_DIM / 2);
    u8* entry = a.rope.kv_cache + (size_t)a.rope.slot_mapping[token] * ENTRY_BYTES;
    await_previous_kernel();
    allow_next_kernel();
    if (index >= ALL_HEADS) {
        if (GATED && index < ALL_HEADS + HEADS) store_gates(a, token, index - ALL_HEADS);
        return;
    }
    const int which = (index >= HEADS) + (index >= HEADS + KV_HEADS);
    const int number = which == 0 ? index : (index - HEADS) % KV_HEADS;
    const float* norm = which < 2 ? a.qk_norm_weights[which] : nullptr;
    float* head = heads[threadIdx.x / 32];

    float squares = 0.f;
    for (int at = 4 * lane; at < HEAD_DIM; at += 128) {
        float v[4];
        load_results(v, a.results, token, which, (GATED && which == 0 ? 2 * number : number) * HEAD_DIM + at);
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i], v[i] *= norm ? norm[at + i] : 1.f;
        store_float4(head + at, v);
    }
    const float factor = norm ? rsqrtf(warp_sum(squares) / HEAD_DIM + a.eps) : 1.f;
    __syncwarp();

    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int at = 128 * r + 4 * lane;
        const bool inside = at < HEAD_DIM;
        float v[4] = {};
        if (inside) {
            UNROLL for (int i = 0; i < 4; i++) v[i] = which < 2 ? factor * rotated(head, at + i, angles) : head[at + i];
        }
        if (which == 0) {
            if (inside) store_float4(a.q + ((size_t)token * HEADS + number) * HEAD_DIM + at, v);
        } else {
            UNROLL for (int i = 0; i < 4; i++) v[i] = clamp_to_f16(v[i]);
            store_kv(entry, (index - HEADS) * HEAD_DIM + at, v, inside);
        }
    }
}
