// 128 bytes of nibbles | 64 bytes of 2-bit tops | 16 signed scales | half d
#pragma once
#include "quant.cuh"

struct Q6_K : Format<256, 210> {
    static constexpr int ZERO = 32;
    static constexpr bool SPLIT = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 top[8];
        load<8>(r.q, block + run / 4 * 64 + run % 2 * 32);
        load<8>(top, block + 128 + run / 4 * 32);
        UNROLL for (int i = 0; i < 8; i++)
            r.q[i] = (r.q[i] >> (run & 2) * 2 & 0x0f0f0f0fu) + 16 * (top[i] >> run % 4 * 2 & 0x03030303u);
        const u32 scales = load_u16(block + 192 + 2 * run);
        UNROLL for (int h = 0; h < 2; h++) r.scale[h] = load_f16(block + 208) * (int)(signed char)(scales >> 8 * h);
        return r;
    }
};
