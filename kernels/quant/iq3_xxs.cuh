// A block of IQ3_XXS has, at these byte offsets:
//    0  d                an FP16 scale
//    2  qs               64 codebook indices, for four values each
//   66  signs_and_scale  a word a run: 4 x 7 signs and a 4-bit scale
#pragma once
#include "quant.cuh"
#include "grids/iq3_xxs.cuh"

struct IQ3_XXS : Format<256, 98> {
    static constexpr bool SIGNED = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ3_XXS_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ3_XXS_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[2];
        u32 signs_and_scale;
        load<2, 2>(qs, block + 2 + 8 * run);
        load<1, 2>(&signs_and_scale, block + 66 + 4 * run);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 entry = codebook<IQ3_XXS>()[byte_of(qs[i / 4], i % 4)];
            const u32 eight_signs = with_parity(signs_and_scale >> (i / 2 * 7));
            out.q[i] = negate_bytes(entry, eight_signs >> (i % 2 * 4));
        }
        const float d = load_f16(block);
        const int scale = signs_and_scale >> 28;
        out.scale[0] = d * (0.5f + scale) * 0.5f;
        return out;
    }
};
