// A RoPE that turns ROPE_PAIRS pairs of a head's values, from ROPE_START on. With ROPE_NEOX it
// pairs the two halves of those values, and otherwise neighbours.
#pragma once
#include "attention/kv.cuh"

// Returns one value of a head after the rotation. `cos_sin` has the token's angles.
__forceinline__ float rotated_value(const float* head, int dim, const float2* cos_sin) {
    const int offset = dim - ROPE_START;
    if (offset < 0 || offset >= 2 * ROPE_PAIRS) {
        return head[dim];
    }
    constexpr int DISTANCE = ROPE_NEOX ? ROPE_PAIRS : 1;
    const bool is_second = ROPE_NEOX ? offset >= ROPE_PAIRS : offset % 2;
    const int first = is_second ? dim - DISTANCE : dim;
    const int pair = (first - ROPE_START) / (ROPE_NEOX ? 1 : 2);
    const float2 rotated = rotate(make_float2(head[first], head[first + DISTANCE]), cos_sin[pair]);
    return is_second ? rotated.y : rotated.x;
}
