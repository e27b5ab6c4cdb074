// IQ1_M shares IQ1_S's codebook. A block has, at these byte offsets:
//    0  qs      32 codebook indices, for eight values each: their low eight bits
//   32  qh      32 nibbles: an index's three high bits, and the sign of its shift by 1/8
//   48  scales  4 x 16 bits: four 3-bit scales, then one nibble of the FP16 scale d
#pragma once
#include "quant/iq1_s.cuh"

struct IQ1_M : Format<256, 56> {
    static constexpr int ZERO = IQ1_S::ZERO;
    static constexpr bool TWO_SCALES = true;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ1_S_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ1_S_GRID;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 scales[2];
        load<2>(scales, block + 48);
        const u32 qs = ((const u32*)block)[run];
        const u32 qh = load_u16(block + 32 + 2 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 index = byte_of(qs, i) | (((qh >> (4 * i)) & 7) << 8);
            const bool shift_down = (qh >> (4 * i)) & 8;
            IQ1_S::decode_entry<IQ1_M>(out.q + 2 * i, index, shift_down);
        }

        u32 d_bits = (scales[0] >> 12) & 0x000f;
        d_bits |= (scales[0] >> 24) & 0x00f0;
        d_bits |= (scales[1] >> 4) & 0x0f00;
        d_bits |= (scales[1] >> 16) & 0xf000;
        const float d = f16_to_f32(d_bits);
        const u32 word = run < 4 ? scales[0] : scales[1];
        const u32 run_scales = word >> ((run & 2) * 8 + run % 2 * 6);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            const int scale = 2 * ((run_scales >> (3 * half)) & 7) + 1;
            out.scale[half] = d * scale * 0.125f;
        }
        return out;
    }
};
