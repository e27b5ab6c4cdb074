// A block of IQ2_XXS has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  two words a run: four codebook indices, then 4 x 7 signs and a 4-bit scale
#pragma once
#include "quant.cuh"
#include "grids/iq2_xxs.cuh"

struct IQ2_XXS : Format<256, 66> {
    static constexpr bool SIGNED = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ2_XXS_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ2_XXS_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[2];
        load<2, 2>(qs, block + 2 + 8 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 index = byte_of(qs[0], i);
            const u32 signs = with_parity(qs[1] >> (7 * i));
            decode_signed_entry<IQ2_XXS>(out.q + 2 * i, index, signs);
        }
        const float d = load_f16(block);
        const int scale = qs[1] >> 28;
        out.scale[0] = d * (0.5f + scale) * 0.25f;
        return out;
    }
};
