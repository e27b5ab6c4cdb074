// 64 bytes of 2-bit values, four runs to 32 bytes | half scale
#pragma once
#include "quant.cuh"

struct TQ2_0 : Format<256, 66> {
    static constexpr int ZERO = 1;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        load<8>(r.q, block + run / 4 * 32);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] = r.q[i] >> run % 4 * 2 & 0x03030303u;
        r.scale[0] = load_f16(block + 64);
        return r;
    }
};
