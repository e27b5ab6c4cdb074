// 32 index bytes | 32 x (3 high index bits, sign of the shift) | 4 x (four 3-bit scales, a nibble of half d)
#pragma once
#include "quant/iq1_s.cuh"

struct IQ1_M : Format<256, 56> {
    static constexpr int ZERO = IQ1_S::ZERO;
    static constexpr bool SPLIT = true;
    static constexpr int GRID_WORDS = sizeof(IQ1_S_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ1_S_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 s[2];
        load<2>(s, block + 48);
        const u32 low = ((const u32*)block)[run], high = load_u16(block + 32 + 2 * run);
        UNROLL for (int i = 0; i < 4; i++)
            IQ1_S::eighths<IQ1_M>(r.q + 2 * i, byte_of(low, i) | (high >> 4 * i & 7) << 8, high >> 4 * i & 8);
        const float d = f16_to_f32((s[0] >> 12 & 15) | (s[0] >> 24 & 0xf0) | (s[1] >> 4 & 0xf00) | (s[1] >> 16 & 0xf000));
        const u32 scales = (run < 4 ? s[0] : s[1]) >> ((run & 2) * 8 + run % 2 * 6);
        UNROLL for (int h = 0; h < 2; h++) r.scale[h] = d * (int)(2 * (scales >> 3 * h & 7) + 1) * 0.125f;
        return r;
    }
};
