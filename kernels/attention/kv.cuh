// One layer's KV cache: an entry for each token, holding every head's key, then every head's value.
// An f16 entry is halves. A q8_0 entry is all its signed bytes, then a half scale for each 32 of them.
#pragma once
#include "common.cuh"

constexpr int PAGE_SIZE = 16;

struct Rope {
    const float2* cos_sin;    // [position][rotated dimensions / 2]
    const int* positions;     // [tokens]
    const int* slot_mapping;  // [tokens]: the KV slot that takes each token's key and value
    u8* kv_cache;
};

__forceinline__ float2 rotate(float2 pair, float2 angle) {
    return make_float2(pair.x * angle.x - pair.y * angle.y, pair.x * angle.y + pair.y * angle.x);
}

__forceinline__ float clamp_to_f16(float value) { return fabsf(value) > 65504.f ? copysignf(65504.f, value) : value; }
