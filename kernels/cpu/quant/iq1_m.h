// Decodes IQ1_M, whose block quant/iq1_m.cuh describes.
#pragma once
#include "cpu/quant/iq1_s.h"

INLINE Runs decode_iq1_m(Step step) {
    Runs out;
    // The scales are the second half of the block's last 16 bytes.
    const Words tail = load_quads(step, 40, 0);
    const Words front = SHUFFLE_QUADS(tail, tail, 0x2222);
    const Words back = SHUFFLE_QUADS(tail, tail, 0x3333);
    const Words d_low = (front >> 12 & 0x000f) | (front >> 24 & 0x00f0);
    const Words d_high = (back >> 4 & 0x0f00) | (back >> 16 & 0xf000);
    const Floats d = f16_to_floats(d_low | d_high);
    const Words scales = select_words(RUN < 4, front, back) >> ((RUN & 2) * 8 + RUN % 2 * 6);

    const Words qs = load_words(step, 0);
    const Words qh = load_shorts(step, 32);
    Words entries[2];
    Words shift_down[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Words nibbles = (qh >> (8 * half) & 0x000f) | (qh << (12 - 8 * half) & 0x000f0000);
        entries[half] = bytes_of_half(qs, half) | nibbles << 8;
        shift_down[half] = (Words)((Shorts)nibbles >= 8);
    }
    look_up_entries(&IQ1_S_GRID, entries);
    UNROLL for (int half = 0; half < 2; half++) {
        decode_entries(out.q + 4 * half, entries[half], shift_down[half], IQ1_LEVELS);
        out.scale[half] = odd_scale(d, scales >> (3 * half) & 7, 0.125f);
    }
    return out;
}

static const Format IQ1_M = {
    .type = 29,
    .block_values = 256,
    .block_bytes = 56,
    .max_q = 18,
    .zero = 9,
    .two_scales = true,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq1_m,
};
