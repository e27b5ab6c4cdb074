// Decodes IQ2_S, whose block quant/iq2_s.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq2_s.h"

INLINE Runs decode_iq2_s(Step step) {
    Runs out;
    const Words qs = load_words(step, 2);
    const Words signs = load_words(step, 34);
    const Words qh_and_scales = load_quads(step, 66, 0);
    const Words qh = pick_byte(qh_and_scales, RUN);
    const Words scales = pick_byte(qh_and_scales, 8 + RUN);
    const Floats d = load_f16(step, 0);
    Words entries[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Words high_bits = (qh << (8 - 4 * half) | qh << (22 - 4 * half)) & 0x03000300;
        entries[half] = bytes_of_half(qs, half) | high_bits;
    }
    look_up_entries(&IQ2_S_GRID, entries);
    UNROLL for (int half = 0; half < 2; half++) {
        decode_entries(out.q + 4 * half, entries[half], bytes_of_half(signs, half), IQ2_LEVELS);
        out.scale[half] = odd_scale(d, scales >> (4 * half) & 15, 0.125f);
    }
    return out;
}

static const Format IQ2_S = {
    .type = 22,
    .block_values = 256,
    .block_bytes = 82,
    .two_scales = true,
    .max_q = CODEBOOK_MAX_Q,
    .bias = CODEBOOK_BIAS,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq2_s,
};
