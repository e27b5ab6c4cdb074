// Rotates the indexer's queries and keys.
//
// Parameters: HEAD_DIM, and those of partial_rope.cuh.
#pragma once
#include "attention/partial_rope.cuh"

// Rotates four values of a head, and writes them as FP16 to their place in `out`.
__forceinline__ void store_rotated(u8* out, const float* head, int dim, const float2* cos_sin) {
    float values[4];
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = clamp_to_f16(rotated_value(head, dim + i, cos_sin));
    }
    store_kv<false, HEAD_DIM>(out, dim, values, true);
}
