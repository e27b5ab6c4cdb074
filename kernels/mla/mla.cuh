// In latent attention a cache entry is one key of HEAD_DIM values, for all heads. The first KV_LORA_RANK of them serve as
// the value too, and the rest are rotated. The types of entry are as in kv.cuh.
#pragma once
#include "attention/kv.cuh"

constexpr int ROTATED = HEAD_DIM - KV_LORA_RANK;
constexpr float NO_PEAK = -1e30f;

// `at` counts from the first rotated value.
__forceinline__ void rotate_four(float (&v)[4], const float2* angles, int position, int at) {
    UNROLL for (int i = 0; i < 4; i += 2) {
        const float2 pair = rotate(make_float2(v[i], v[i + 1]), angles[(size_t)position * (ROTATED / 2) + (at + i) / 2]);
        v[i] = pair.x, v[i + 1] = pair.y;
    }
}
