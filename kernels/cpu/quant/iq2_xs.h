// Decodes IQ2_XS, whose block quant/iq2_xs.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq2_xs.h"

INLINE Runs decode_iq2_xs(Step step) {
    Runs out;
    Words qs[2];
    load_two_words(qs, step, 2);
    Words entries[2] = {qs[0], qs[1]};
    look_up_entries(&IQ2_XS_GRID, entries);
    // The scales are the second half of the block's last 16 bytes.
    const Words scales = pick_byte(load_quads(step, 58, 0), 8 + RUN);
    const Floats d = load_f16(step, 0);
    UNROLL for (int half = 0; half < 2; half++) {
        const Words signs = with_parity((Words)((Shorts)qs[half] >> 9));
        decode_entries(out.q + 4 * half, entries[half], signs, IQ2_LEVELS);
        out.scale[half] = odd_scale(d, scales >> (4 * half) & 15, 0.125f);
    }
    return out;
}

static const Format IQ2_XS = {
    .type = 17,
    .block_values = 256,
    .block_bytes = 74,
    .two_scales = true,
    .max_q = CODEBOOK_MAX_Q,
    .bias = CODEBOOK_BIAS,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq2_xs,
};
