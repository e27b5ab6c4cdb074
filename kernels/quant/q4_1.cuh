// half scale | half offset | 16 bytes of nibbles
#pragma once
#include "quant.cuh"

struct Q4_1 : Format<32, 20> {
    static constexpr bool OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[5];
        load<5>(w, block);
        split_nibbles(r.q, w + 1);
        r.scale[0] = f16_to_f32(w[0]), r.offset[0] = f16_to_f32(w[0] >> 16);
        return r;
    }
};
