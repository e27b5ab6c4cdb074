// A block of IQ1_S has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  32 codebook indices, for eight values each: their low eight bits
//   34  qh  16 bits a run: 4 x 3 high index bits, a 3-bit scale, and the sign of a shift by 1/8
#pragma once
#include "quant.cuh"
#include "grids/iq1_s.cuh"

struct IQ1_S : Format<256, 50> {
    static constexpr int ZERO = 9;
    static constexpr int CODEBOOK_WORDS = sizeof(IQ1_S_GRID) / 4;

    static __forceinline__ const u32* codebook_source() {
        return IQ1_S_GRID;
    }

    // Writes an entry's eight values to q[0] and q[1], in units of 1/8. A codebook word holds eight
    // trits as 0, 1 or 2: four in the low nibbles, and four in the high ones.
    template <class Q>
    static __forceinline__ void decode_entry(u32* q, u32 index, bool shift_down) {
        const u32 entry = codebook<Q>()[index];
        const u32 shift = shift_down ? 0 : 0x02020202u;
        q[0] = (entry & 0x03030303u) * 8 + shift;
        q[1] = ((entry >> 1) & 0x18181818u) + shift;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qs;
        load<1, 2>(&qs, block + 2 + 4 * run);
        const u32 qh = load_u16(block + 34 + 2 * run);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 index = byte_of(qs, i) | (((qh >> (3 * i)) & 7) << 8);
            const bool shift_down = qh >> 15;
            decode_entry<IQ1_S>(out.q + 2 * i, index, shift_down);
        }
        const float d = load_f16(block);
        const int scale = 2 * ((qh >> 12) & 7) + 1;
        out.scale[0] = d * scale * 0.125f;
        return out;
    }
};
