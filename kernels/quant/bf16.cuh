// The upper halves of floats, taken 32 at a time.
#pragma once
#include "quant.cuh"

struct BF16 : Format<32, 64> {
    static constexpr bool FLOAT = true;

    static __forceinline__ void floats(const u8* block, float (&v)[32]) {
        u32 w[16];
        load<16>(w, block);
        UNROLL for (int i = 0; i < 32; i++) v[i] = __uint_as_float(i % 2 ? w[i / 2] & 0xffff0000u : w[i / 2] << 16);
    }
};
