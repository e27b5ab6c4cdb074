// A block of Q5_0 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qh  the fifth bit of each value
//    6  qs  32 nibbles
#pragma once
#include "quant.cuh"

struct Q5_0 : Format<32, 22> {
    static constexpr int ZERO = 16;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 words[5];
        load<5, 2>(words, block + 2);
        split_nibbles(out.q, words + 1);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] += 16 * spread_bits(words[0] >> (4 * i));
        }
        out.scale[0] = load_f16(block);
        return out;
    }
};
