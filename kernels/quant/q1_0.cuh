// A block of Q1_0 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  128 bits, the lowest first; a one is +d and a zero is -d
#pragma once
#include "quant.cuh"

struct Q1_0 : Format<128, 18> {
    static constexpr int ZERO = 1;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 bits;
        load<1, 2>(&bits, block + 2 + 4 * run);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            // This is `spread_bits`, doubled.
            out.q[i] = ((bits >> (4 * i) & 15) * 0x00408102u) & 0x02020202u;
        }
        out.scale[0] = load_f16(block);
        return out;
    }
};
