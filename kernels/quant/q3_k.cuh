// A block of Q3_K has, at these byte offsets:
//    0  hmask   the third bit of each value; a run has one bit of every byte
//   32  qs      the low two bits; four runs share each 32 bytes
//   96  scales  16 6-bit scales: eight bytes of low nibbles, then four bytes of high bits
//  108  d       an FP16 scale
#pragma once
#include "quant.cuh"

struct Q3_K : Format<256, 110> {
    static constexpr int ZERO = 4;
    static constexpr bool TWO_SCALES = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 hmask[8];
        load<8>(hmask, block);
        load<8>(out.q, block + 32 + run / 4 * 32);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 low = (out.q[i] >> (run % 4 * 2)) & 0x03030303u;
            const u32 high = (hmask[i] >> run) & 0x01010101u;
            out.q[i] = low + 4 * high;
        }
        const u32 scales_l = (load_u16(block + 96 + run % 4 * 2) >> (run / 4 * 4)) & 0x0f0f;
        const u32 scales_h = (load_u16(block + 104 + run % 2 * 2) >> (run / 2 * 2)) & 0x0303;
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const float d = load_f16(block + 108);
            const int scale = byte_of(scales_l | (scales_h << 4), half);
            out.scale[half] = d * (scale - 32);
        }
        return out;
    }
};
