// half d | 32 x (9-bit index, 7 signs) | 16 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq2_xs.cuh"

struct IQ2_XS : Format<256, 74> {
    static constexpr bool SIGNED = true, SPLIT = true;
    static constexpr int GRID_WORDS = sizeof(IQ2_XS_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ2_XS_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 w[2];
        load<2, 2>(w, block + 2 + 8 * run);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 code = w[i / 2] >> i % 2 * 16;
            signed_entry<IQ2_XS>(r.q + 2 * i, code & 511, with_parity(code >> 9));
        }
        UNROLL for (int h = 0; h < 2; h++) r.scale[h] = load_f16(block) * (0.5f + (block[66 + run] >> 4 * h & 15)) * 0.25f;
        return r;
    }
};
