// A block of Q6_K has, at these byte offsets:
//    0  ql      the low four bits of each value
//  128  qh      the high two bits; four runs share each 32 bytes
//  192  scales  16 signed bytes
//  208  d       an FP16 scale
#pragma once
#include "quant.cuh"

struct Q6_K : Format<256, 210> {
    static constexpr int ZERO = 32;
    static constexpr bool TWO_SCALES = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qh[8];
        load<8>(out.q, block + run / 4 * 64 + run % 2 * 32);
        load<8>(qh, block + 128 + run / 4 * 32);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 low = (out.q[i] >> ((run & 2) * 2)) & 0x0f0f0f0fu;
            const u32 high = (qh[i] >> (run % 4 * 2)) & 0x03030303u;
            out.q[i] = low + 16 * high;
        }
        const u32 scales = load_u16(block + 192 + 2 * run);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const float d = load_f16(block + 208);
            const int scale = (signed char)(scales >> (8 * half));
            out.scale[half] = d * scale;
        }
        return out;
    }
};
