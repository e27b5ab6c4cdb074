// The layout of one layer's KV cache, and what the kernels that write or read it share.
//
// Each token has an entry in its KV slot, which holds every head's key and then every head's value.
// An f16 entry is just those values. A q8_0 entry has all its signed bytes first, and then an FP16
// scale for each 32 of them.
//
// A layer's entries lie side by side within a page, and `page_bytes` lead from one page to the
// next.
#pragma once
#include "common.cuh"

constexpr int PAGE_SIZE = 16;  // KV slots
constexpr int Q8_BLOCK = 32;   // values that share a scale
constexpr float F16_MAX = 65504.f;
// A softmax's row_max starts here. It is finite, so that subtracting it never gives a NaN.
constexpr float EMPTY_ROW_MAX = -1e30f;

// The order of the matrices in a fused QKV projection.
enum { MATRIX_Q, MATRIX_K, MATRIX_V };

struct Rope {
    const float2* cos_sin;    // [tokens][rotated dimensions / 2]
    const int* slot_mapping;  // [tokens]: the KV slot that takes each token's key and value
    u8* kv_cache;
    long long page_bytes;
};

// Returns the offset of a KV slot's entry in the cache.
__forceinline__ size_t entry_offset(u32 kv_slot, size_t page_bytes, u32 entry_bytes) {
    return kv_slot / PAGE_SIZE * page_bytes + kv_slot % PAGE_SIZE * entry_bytes;
}

// Returns the entry that takes a token's key and value.
__forceinline__ u8* entry_to_write(const Rope& rope, u32 kv_slot, u32 entry_bytes) {
    return rope.kv_cache + entry_offset(kv_slot, rope.page_bytes, entry_bytes);
}

__forceinline__ float2 rotate(float2 pair, float2 cos_sin) {
    const float x = rounded_fma(pair.x, cos_sin.x, -rounded_mul(pair.y, cos_sin.y));
    const float y = rounded_fma(pair.x, cos_sin.y, rounded_mul(pair.y, cos_sin.x));
    return make_float2(x, y);
}

// Keeps a value from becoming infinite in FP16. A NaN passes through.
__forceinline__ float clamp_to_f16(float value) {
    return fabsf(value) > F16_MAX ? copysignf(F16_MAX, value) : value;
}

// Writes four values at `index` of an entry of ENTRY_VALUES values. The whole warp must call this,
// with consecutive indices, because eight lanes share a q8_0 scale. Only `active` lanes write.
template <bool Q8, int ENTRY_VALUES>
__forceinline__ void store_kv(u8* entry, int index, const float (&values)[4], bool active) {
    if (Q8) {
        const float low_max = fmaxf(fabsf(values[0]), fabsf(values[1]));
        const float high_max = fmaxf(fabsf(values[2]), fabsf(values[3]));
        const float abs_max = warp_max<Q8_BLOCK / 4>(fmaxf(low_max, high_max));
        const float scale = abs_max / 127.f;
        const float inv_scale = scale > 0.f ? 1.f / scale : 0.f;
        u32 bytes = 0;
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 level = __float2int_rn(values[i] * inv_scale) & 255u;
            bytes |= level << (8 * i);
        }
        if (active) {
            *(u32*)(entry + index) = bytes;
        }
        if (active && index % Q8_BLOCK == 0) {
            const u16 scale_bits = pack_f16x2(scale, 0.f);
            u16* scales = (u16*)(entry + ENTRY_VALUES);
            scales[index / Q8_BLOCK] = scale_bits;
        }
    } else if (active) {
        const u32 low = pack_f16x2(values[0], values[1]);
        const u32 high = pack_f16x2(values[2], values[3]);
        *(uint2*)(entry + 2 * index) = make_uint2(low, high);
    }
}

// Dequantises the eight signed bytes of two words to FP16. `scale` holds their FP16 scale twice.
__forceinline__ uint4 dequantize_q8(u32 low_bytes, u32 high_bytes, u32 scale) {
    // Flipping its top bit adds 128 to a signed byte. Placed under 0x64, it then reads as the FP16
    // value 1024 + 128 + byte.
    constexpr u32 BIAS = 0x64806480u;
    constexpr u32 LOW_PAIR = 0x4140;
    constexpr u32 HIGH_PAIR = 0x4342;
    const auto pair = [&](u32 bytes, u32 selector) {
        const u32 biased = __byte_perm(bytes ^ 0x80808080u, 0x64646464u, selector);
        return fma_f16x2(sub_f16x2(biased, BIAS), scale, 0);
    };
    return make_uint4(pair(low_bytes, LOW_PAIR), pair(low_bytes, HIGH_PAIR),
                      pair(high_bytes, LOW_PAIR), pair(high_bytes, HIGH_PAIR));
}
