// half scale | 32 fifth bits | 16 bytes of nibbles
#pragma once
#include "quant.cuh"

struct Q5_0 : Format<32, 22> {
    static constexpr int ZERO = 16;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[5];
        load<5, 2>(w, block + 2);
        split_nibbles(r.q, w + 1);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] += 16 * spread_bits(w[0] >> 4 * i);
        r.scale[0] = load_f16(block);
        return r;
    }
};
