// A block of IQ2_XS has, at these byte offsets:
//    0  d       an FP16 scale
//    2  qs      32 x 16 bits, for eight values each: a 9-bit codebook index and seven signs
//   66  scales  16 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq2_xs.cuh"

struct IQ2_XS : Format<256, 74> {
    static constexpr bool SIGNED = true;
    static constexpr bool TWO_SCALES = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ2_XS_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ2_XS_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[2];
        load<2, 2>(qs, block + 2 + 8 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 code = qs[i / 2] >> (i % 2 * 16);
            const u32 index = code & 511;
            const u32 signs = with_parity(code >> 9);
            decode_signed_entry<IQ2_XS>(out.q + 2 * i, index, signs);
        }
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const float d = load_f16(block);
            const int scale = (block[66 + run] >> (4 * half)) & 15;
            out.scale[half] = d * (0.5f + scale) * 0.25f;
        }
        return out;
    }
};
