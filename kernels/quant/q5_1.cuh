// half scale | half offset | 32 fifth bits | 16 bytes of nibbles
#pragma once
#include "quant.cuh"

struct Q5_1 : Format<32, 24> {
    static constexpr bool OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[6];
        load<6>(w, block);
        split_nibbles(r.q, w + 2);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] += 16 * spread_bits(w[1] >> 4 * i);
        r.scale[0] = f16_to_f32(w[0]), r.offset[0] = f16_to_f32(w[0] >> 16);
        return r;
    }
};
