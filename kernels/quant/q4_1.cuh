// A block of Q4_1 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  m   an FP16 offset
//    4  qs  32 nibbles
#pragma once
#include "quant.cuh"

struct Q4_1 : Format<32, 20> {
    static constexpr bool HAS_OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 words[5];
        load<5>(words, block);
        split_nibbles(out.q, words + 1);
        out.scale[0] = f16_to_f32(words[0]);
        out.offset[0] = f16_to_f32(words[0] >> 16);
        return out;
    }
};
