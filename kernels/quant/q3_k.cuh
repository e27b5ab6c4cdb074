// 32 bytes of third bits | 64 bytes of 2-bit values | 16 6-bit scales: 8 bytes low, 4 bytes high | half d
#pragma once
#include "quant.cuh"

struct Q3_K : Format<256, 110> {
    static constexpr int ZERO = 4;
    static constexpr bool SPLIT = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 third[8];
        load<8>(third, block);
        load<8>(r.q, block + 32 + run / 4 * 32);
        UNROLL for (int i = 0; i < 8; i++)
            r.q[i] = (r.q[i] >> run % 4 * 2 & 0x03030303u) + 4 * (third[i] >> run & 0x01010101u);
        const u32 low = load_u16(block + 96 + run % 4 * 2) >> run / 4 * 4 & 0x0f0f;
        const u32 high = load_u16(block + 104 + run % 2 * 2) >> run / 2 * 2 & 0x0303;
        UNROLL for (int h = 0; h < 2; h++) r.scale[h] = load_f16(block + 108) * ((int)byte_of(low | high << 4, h) - 32);
        return r;
    }
};
