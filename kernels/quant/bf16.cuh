// BF16 values are the upper 16 bits of floats. Any 32 of them count as a block.
#pragma once
#include "quant.cuh"

struct BF16 : Format<32, 64> {
    static constexpr bool IS_FLOAT = true;

    static __forceinline__ void to_floats(const u8* block, float (&values)[32]) {
        u32 pairs[16];
        load<16>(pairs, block);
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            const u32 bits = i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16;
            values[i] = __uint_as_float(bits);
        }
    }
};
