// Decodes IQ1_S, whose block quant/iq1_s.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq1_s.h"

// The three ranks in units of 1/8. In place of a sign, the top bit of the index shifts them down.
static const uint8_t IQ1_LEVELS[16] = {2, 10, 18, 0, 2, 10, 18, 0, 0, 8, 16, 0, 0, 8, 16, 0};

INLINE Runs decode_iq1_s(Step step) {
    Runs out;
    const Words qs = load_words(step, 2);
    const Words qh = load_shorts(step, 34);
    const Words shift_down = (Words)(qh >> 15 != 0);
    Words entries[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Words first_high = qh << (8 - 6 * half) & 0x00000700;
        const Words second_high = qh << (21 - 6 * half) & 0x07000000;
        entries[half] = bytes_of_half(qs, half) | first_high | second_high;
    }
    look_up_entries(&IQ1_S_GRID, entries);
    UNROLL for (int half = 0; half < 2; half++) {
        decode_entries(out.q + 4 * half, entries[half], shift_down, IQ1_LEVELS);
    }
    out.scale[0] = odd_scale(load_f16(step, 0), qh >> 12 & 7, 0.125f);
    return out;
}

static const Format IQ1_S = {
    .type = 19,
    .block_values = 256,
    .block_bytes = 50,
    .max_q = 18,
    .zero = 9,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq1_s,
};
