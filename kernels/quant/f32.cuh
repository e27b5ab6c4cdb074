// Floats, taken 32 at a time.
#pragma once
#include "quant.cuh"

struct F32 : Format<32, 128> {
    static constexpr bool FLOAT = true;

    static __forceinline__ void floats(const u8* block, float (&v)[32]) {
        UNROLL for (int i = 0; i < 32; i += 4) load_float4(v + i, (const float*)block + i);
    }
};
