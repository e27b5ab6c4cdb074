// half d | for each run: 4 index bytes, then a word of 4 x 7 signs and a 4-bit scale
#pragma once
#include "quant.cuh"
#include "grids/iq2_xxs.cuh"

struct IQ2_XXS : Format<256, 66> {
    static constexpr bool SIGNED = true;
    static constexpr int GRID_WORDS = sizeof(IQ2_XXS_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ2_XXS_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 w[2];
        load<2, 2>(w, block + 2 + 8 * run);
        UNROLL for (int i = 0; i < 4; i++) signed_entry<IQ2_XXS>(r.q + 2 * i, byte_of(w[0], i), with_parity(w[1] >> 7 * i));
        r.scale[0] = load_f16(block) * (0.5f + (int)(w[1] >> 28)) * 0.25f;
        return r;
    }
};
