// A block of IQ3_S has, at these byte offsets:
//    0  d       an FP16 scale
//    2  qs      64 codebook indices, for four values each: their low eight bits
//   66  qh      the ninth bit of each index
//   74  signs   a bit for each value
//  106  scales  eight 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq3_s.cuh"

struct IQ3_S : Format<256, 110> {
    static constexpr bool SIGNED = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ3_S_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ3_S_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs[2];
        u32 signs;
        load<2, 2>(qs, block + 2 + 8 * run);
        load<1, 2>(&signs, block + 74 + 4 * run);
        const u32 qh = block[66 + run];
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            const u32 index = byte_of(qs[i / 4], i % 4) | (((qh >> i) & 1) << 8);
            out.q[i] = negate_bytes(codebook<IQ3_S>()[index], signs >> (4 * i));
        }
        const float d = load_f16(block);
        const int scale = (block[106 + run / 2] >> (run % 2 * 4)) & 15;
        out.scale[0] = d * (1 + 2 * scale);
        return out;
    }
};
