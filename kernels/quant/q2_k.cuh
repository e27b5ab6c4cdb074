// 16 bytes of 4-bit scale and minimum | 64 bytes of 2-bit values, four runs to 32 bytes | half d | half dmin
#pragma once
#include "quant.cuh"

struct Q2_K : Format<256, 84> {
    static constexpr bool SPLIT = true, OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        load<8>(r.q, block + 16 + run / 4 * 32);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] = r.q[i] >> run % 4 * 2 & 0x03030303u;
        const u32 d = *(const u32*)(block + 80), scales = load_u16(block + 2 * run);
        UNROLL for (int h = 0; h < 2; h++) {
            r.scale[h] = f16_to_f32(d) * (int)(scales >> 8 * h & 15);
            r.offset[h] = -f16_to_f32(d >> 16) * (int)(scales >> (8 * h + 4) & 15);
        }
        return r;
    }
};
