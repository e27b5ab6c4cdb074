// Decodes Q4_K, whose block quant/q4_k.cuh describes.
#pragma once
#include "cpu/quant.h"

// Decodes the first 16 bytes of a block. Q5_K shares this.
INLINE void decode_scales_and_minimums(Runs* out, Step step) {
    // Each lane has its scale in its low 16 bits, and its minimum in the high ones. Runs 0-3 find
    // six bits of each in a byte. Runs 4-7 take the top two bits of those bytes, and two nibbles.
    const Words header = load_quads(step, 0, 0);
    const Words bytes = pick_bytes(header, 4 + RUN % 4, 8 + RUN % 4);
    const Words nibbles = pick_byte(header, 12 + RUN % 4);
    const Words late = (bytes >> 2 & 0x00300030) | ((nibbles | nibbles << 12) & 0x000f000f);
    const Words both = select_words(RUN < 4, bytes & 0x003f003f, late);
    Floats d_and_dmin[2];
    load_f16_pair(d_and_dmin, step, 0);
    out->scale[0] = d_and_dmin[0] * to_floats(both & 0xffff);
    out->offset[0] = -d_and_dmin[1] * to_floats(both >> 16);
}

INLINE Runs decode_q4_k(Step step) {
    Runs out;
    Words front[2];
    Words back[2];
    load_halves(front, step, 16, 64);
    load_halves(back, step, 48, 64);
    UNROLL for (int half = 0; half < 2; half++) {
        spread_quads(out.q + 4 * half, front[half], back[half]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        out.q[i] = low_nibbles(out.q[i] >> (RUN % 2 * 4));
    }
    decode_scales_and_minimums(&out, step);
    return out;
}

static const Format Q4_K = {
    .type = 12,
    .block_values = 256,
    .block_bytes = 144,
    .max_q = 15,
    .has_offset = true,
    .decode = decode_q4_k,
};
