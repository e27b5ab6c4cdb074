// half d | 64 index bytes, four values each | for each run: a word of 4 x 7 signs and a 4-bit scale
#pragma once
#include "quant.cuh"
#include "grids/iq3_xxs.cuh"

struct IQ3_XXS : Format<256, 98> {
    static constexpr bool SIGNED = true;
    static constexpr int GRID_WORDS = sizeof(IQ3_XXS_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ3_XXS_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 index[2], signs;
        load<2, 2>(index, block + 2 + 8 * run);
        load<1, 2>(&signs, block + 66 + 4 * run);
        UNROLL for (int i = 0; i < 8; i++)
            r.q[i] = negate_bytes(grid<IQ3_XXS>()[byte_of(index[i / 4], i % 4)], with_parity(signs >> i / 2 * 7) >> i % 2 * 4);
        r.scale[0] = load_f16(block) * (0.5f + (int)(signs >> 28)) * 0.5f;
        return r;
    }
};
