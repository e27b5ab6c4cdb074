// A block of Q4_K has, at these byte offsets:
//    0  d       an FP16 scale for the scales
//    2  dmin    an FP16 scale for the minimums
//    4  scales  eight 6-bit scales and eight 6-bit minimums
//   16  qs      256 nibbles; two runs share each 32 bytes
#pragma once
#include "quant.cuh"

struct Q4_K : Format<256, 144> {
    static constexpr bool HAS_OFFSET = true;

    // Decodes a run whose block has its nibbles at `qs`. Q5_K shares this.
    static __forceinline__ Run decode_nibbles(const u8* block, const u8* qs, u32 run) {
        Run out;
        u32 header[4];
        load<4>(header, block);
        // Runs 0-3 find their scale in the low six bits of a byte of word 1, and their minimum
        // likewise in word 2. Runs 4-7 take the top two bits of those bytes, and a nibble each from
        // word 3.
        const u32 two_bytes = __byte_perm(header[1], header[2], 0x40 + run % 4 * 0x11);
        const u32 nibbles = header[3] >> (run % 4 * 8);
        u32 scale_and_min = two_bytes;
        if (run >= 4) {
            scale_and_min =
                ((two_bytes >> 2) & 0x3030) | (nibbles & 15) | ((nibbles << 4) & 0x0f00);
        }

        const float d = f16_to_f32(header[0]);
        const int scale = scale_and_min & 63;
        out.scale[0] = d * scale;
        const float dmin = f16_to_f32(header[0] >> 16);
        const int minimum = (scale_and_min >> 8) & 63;
        out.offset[0] = -dmin * minimum;

        load<8>(out.q, qs + run / 2 * 32);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] = (out.q[i] >> (run % 2 * 4)) & 0x0f0f0f0fu;
        }
        return out;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        return decode_nibbles(block, block + 16, run);
    }
};
