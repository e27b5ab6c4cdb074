// half scale | 16 bytes of nibbles
#pragma once
#include "quant.cuh"

struct Q4_0 : Format<32, 18> {
    static constexpr int ZERO = 8;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[4];
        load<4, 2>(w, block + 2);
        split_nibbles(r.q, w);
        r.scale[0] = load_f16(block);
        return r;
    }
};
