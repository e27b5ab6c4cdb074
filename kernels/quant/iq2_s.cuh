// A block of IQ2_S has, at these byte offsets:
//    0  d       an FP16 scale
//    2  qs      32 codebook indices, for eight values each: their low eight bits
//   34  signs   a bit for each value
//   66  qh      two high bits for each index
//   74  scales  16 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq2_s.cuh"

struct IQ2_S : Format<256, 82> {
    static constexpr bool SIGNED = true;
    static constexpr bool TWO_SCALES = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ2_S_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ2_S_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs;
        u32 signs;
        load<1, 2>(&qs, block + 2 + 4 * run);
        load<1, 2>(&signs, block + 34 + 4 * run);
        const u32 qh = block[66 + run];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 index = byte_of(qs, i) | (((qh >> (2 * i)) & 3) << 8);
            decode_signed_entry<IQ2_S>(out.q + 2 * i, index, signs >> (8 * i));
        }
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const float d = load_f16(block);
            const int scale = (block[74 + run] >> (4 * half)) & 15;
            out.scale[half] = d * (0.5f + scale) * 0.25f;
        }
        return out;
    }
};
