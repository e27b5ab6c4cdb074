// 4 unsigned E4M3 scales | 32 bytes of E2M1 nibbles, 8 bytes to a scale
#pragma once
#include "quant/mxfp4.cuh"

struct NVFP4 : Format<64, 36> {
    static constexpr bool SIGNED = true, SPLIT = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 w[4];
        load<4, 4>(w, block + 4 + 16 * run);
        UNROLL for (int i = 0; i < 4; i++) look_up(w[i], MXFP4::doubled(), r.q[i / 2 * 4 + i % 2], r.q[i / 2 * 4 + i % 2 + 2]);
        const u32 scales = load_u16(block + 2 * run);
        UNROLL for (int h = 0; h < 2; h++) {
            // Shifted into a half's fields, E4M3 reads 256 times too small. 0x7f is its NaN, and counts as zero.
            const u32 bits = byte_of(scales, h);
            r.scale[h] = bits == 0x7f ? 0.f : 128.f * f16_to_f32((bits & 0x7f) << 7);
        }
        return r;
    }
};
