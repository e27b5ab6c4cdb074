// A block of Q2_K has, at these byte offsets:
//    0  scales  16 bytes, each a 4-bit scale and a 4-bit minimum
//   16  qs      256 2-bit values; four runs share each 32 bytes
//   80  d       an FP16 scale for the scales
//   82  dmin    an FP16 scale for the minimums
#pragma once
#include "quant.cuh"

struct Q2_K : Format<256, 84> {
    static constexpr bool TWO_SCALES = true;
    static constexpr bool HAS_OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        load<8>(out.q, block + 16 + run / 4 * 32);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] = (out.q[i] >> (run % 4 * 2)) & 0x03030303u;
        }
        const u32 d_and_dmin = *(const u32*)(block + 80);
        const u32 scales = load_u16(block + 2 * run);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const float d = f16_to_f32(d_and_dmin);
            const int scale = (scales >> (8 * half)) & 15;
            out.scale[half] = d * scale;
            const float dmin = f16_to_f32(d_and_dmin >> 16);
            const int minimum = (scales >> (8 * half + 4)) & 15;
            out.offset[half] = -dmin * minimum;
        }
        return out;
    }
};
