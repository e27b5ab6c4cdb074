// A block of Q5_1 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  m   an FP16 offset
//    4  qh  the fifth bit of each value
//    8  qs  32 nibbles
#pragma once
#include "quant.cuh"

struct Q5_1 : Format<32, 24> {
    static constexpr bool HAS_OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 words[6];
        load<6>(words, block);
        split_nibbles(out.q, words + 2);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] += 16 * spread_bits(words[1] >> (4 * i));
        }
        out.scale[0] = f16_to_f32(words[0]);
        out.offset[0] = f16_to_f32(words[0] >> 16);
        return out;
    }
};
