// A block of Q4_0 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  32 nibbles
#pragma once
#include "quant.cuh"

struct Q4_0 : Format<32, 18> {
    static constexpr int ZERO = 8;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 qs[4];
        load<4, 2>(qs, block + 2);
        split_nibbles(out.q, qs);
        out.scale[0] = load_f16(block);
        return out;
    }
};
