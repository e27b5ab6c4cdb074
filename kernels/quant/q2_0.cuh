// A block of Q2_0 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  64 2-bit values, in order from the lowest bits on
#pragma once
#include "quant.cuh"

struct Q2_0 : Format<64, 18> {
    static constexpr int ZERO = 1;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[2];
        load<2, 2>(qs, block + 2 + 8 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            // Two bytes hold eight values. Each byte is paired with a shifted copy of itself.
            const u32 word = qs[i / 2];
            const u32 paired = __byte_perm(word, word >> 2, i % 2 ? 0x7362 : 0x5140);
            const u32 values_0145 = paired & 0x03030303u;
            const u32 values_2367 = (paired >> 4) & 0x03030303u;
            out.q[2 * i] = __byte_perm(values_0145, values_2367, 0x5410);
            out.q[2 * i + 1] = __byte_perm(values_0145, values_2367, 0x7632);
        }
        out.scale[0] = load_f16(block);
        return out;
    }
};
