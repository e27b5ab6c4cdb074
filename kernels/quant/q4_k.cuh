// half d | half dmin | 12 bytes of 6-bit scales and minimums | 128 bytes of nibbles, two runs to 32 bytes
#pragma once
#include "quant.cuh"

struct Q4_K : Format<256, 144> {
    static constexpr bool OFFSET = true;

    // Runs 0-3 have their six bits in one byte; runs 4-7 take two bits from those and four from the last word.
    static __forceinline__ Run scaled_nibbles(const u8* block, const u8* nibbles, u32 run) {
        Run r;
        u32 head[4];
        load<4>(head, block);
        const u32 both = __byte_perm(head[1], head[2], 0x40 + run % 4 * 0x11), rest = head[3] >> run % 4 * 8;
        const u32 six = run < 4 ? both : (both >> 2 & 0x3030) | (rest & 15) | (rest << 4 & 0x0f00);
        r.scale[0] = f16_to_f32(head[0]) * (int)(six & 63);
        r.offset[0] = -f16_to_f32(head[0] >> 16) * (int)(six >> 8 & 63);
        load<8>(r.q, nibbles + run / 2 * 32);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] = r.q[i] >> run % 2 * 4 & 0x0f0f0f0fu;
        return r;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) { return scaled_nibbles(block, block + 16, run); }
};
