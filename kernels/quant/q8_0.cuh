// half scale | 32 signed bytes
#pragma once
#include "quant.cuh"

struct Q8_0 : Format<32, 34> {
    static constexpr bool SIGNED = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        load<8, 2>(r.q, block + 2);
        r.scale[0] = load_f16(block);
        return r;
    }
};
