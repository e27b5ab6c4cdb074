// half d | 32 index bytes | 32 sign bytes | 32 x 2 high index bits | 16 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq2_s.cuh"

struct IQ2_S : Format<256, 82> {
    static constexpr bool SIGNED = true, SPLIT = true;
    static constexpr int GRID_WORDS = sizeof(IQ2_S_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ2_S_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 low, signs;
        load<1, 2>(&low, block + 2 + 4 * run);
        load<1, 2>(&signs, block + 34 + 4 * run);
        const u32 high = block[66 + run];
        UNROLL for (int i = 0; i < 4; i++)
            signed_entry<IQ2_S>(r.q + 2 * i, byte_of(low, i) | (high >> 2 * i & 3) << 8, signs >> 8 * i);
        UNROLL for (int h = 0; h < 2; h++) r.scale[h] = load_f16(block) * (0.5f + (block[74 + run] >> 4 * h & 15)) * 0.25f;
        return r;
    }
};
