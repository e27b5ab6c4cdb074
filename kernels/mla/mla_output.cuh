// Writes the final results of attention in the latent space.
//
// Parameters: KV_LORA_RANK; FLOAT_IO, for floats in place of FP16; and BACK_PAIRS, the number of
// pairs at the end of each result that RoPE turns back.
#pragma once
#include "mla/mla.cuh"

struct LatentOutput {
    void* values;           // [row][head][KV_LORA_RANK]
    const float2* cos_sin;  // [row][BACK_PAIRS]
    int heads;
    int padding;
};

constexpr int LATENT_PAIRS = KV_LORA_RANK / 2;

// Writes values 2 * pair and the next of a query, which is row * heads + head.
__forceinline__ void store_output(const LatentOutput& out, u32 query, int pair, float low,
                                  float high) {
    float2 values = make_float2(low, high);
    const int rotated_pair = pair - (LATENT_PAIRS - BACK_PAIRS);
    if (BACK_PAIRS > 0 && rotated_pair >= 0) {
        const float2 cos_sin = out.cos_sin[query / out.heads * BACK_PAIRS + rotated_pair];
        values = rotate(values, make_float2(cos_sin.x, -cos_sin.y));
    }
    const size_t index = (size_t)query * LATENT_PAIRS + pair;
    if (FLOAT_IO) {
        ((float2*)out.values)[index] = values;
    } else {
        ((u32*)out.values)[index] = pack_f16x2(values.x, values.y);
    }
}
