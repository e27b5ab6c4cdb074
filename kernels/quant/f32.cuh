// Any 32 floats count as a block.
#pragma once
#include "quant.cuh"

struct F32 : Format<32, 128> {
    static constexpr bool IS_FLOAT = true;

    static __forceinline__ void to_floats(const u8* block, float (&values)[32]) {
        #pragma unroll
        for (int i = 0; i < 32; i += 4) {
            load_float4(values + i, (const float*)block + i);
        }
    }
};
