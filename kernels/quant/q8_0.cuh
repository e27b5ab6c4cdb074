// A block of Q8_0 has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  32 signed bytes
#pragma once
#include "quant.cuh"

struct Q8_0 : Format<32, 34> {
    static constexpr bool SIGNED = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        load<8, 2>(out.q, block + 2);
        out.scale[0] = load_f16(block);
        return out;
    }
};
