// A block of NVFP4 has, at these byte offsets:
//    0  d   four unsigned E4M3 scales
//    4  qs  64 E2M1 nibbles, in eight bytes for each scale
#pragma once
#include "quant/mxfp4.cuh"

struct NVFP4 : Format<64, 36> {
    static constexpr bool SIGNED = true;
    static constexpr bool TWO_SCALES = true;
    static constexpr u32 E4M3_NAN = 0x7f;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[4];
        load<4, 4>(qs, block + 4 + 16 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const int word = i / 2 * 4 + i % 2;
            look_up_nibbles(qs[i], MXFP4::doubled_levels(), out.q[word], out.q[word + 2]);
        }
        const u32 scales = load_u16(block + 2 * run);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            // Shifted into the fields of an FP16 value, E4M3 reads 256 times too small, and the
            // levels are doubled. A NaN counts as zero.
            const u32 bits = byte_of(scales, half);
            out.scale[half] = bits == E4M3_NAN ? 0.f : 128.f * f16_to_f32((bits & 0x7f) << 7);
        }
        return out;
    }
};
