// Decodes IQ2_XXS, whose block quant/iq2_xxs.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq2_xxs.h"

INLINE Runs decode_iq2_xxs(Step step) {
    Runs out;
    Words qs[2];
    load_two_words(qs, step, 2);
    Words entries[2] = {bytes_of_half(qs[0], 0), bytes_of_half(qs[0], 1)};
    look_up_entries(&IQ2_XXS_GRID, entries);
    UNROLL for (int half = 0; half < 2; half++) {
        decode_entries(out.q + 4 * half, entries[half], unpack_signs(qs[1], half), IQ2_LEVELS);
    }
    out.scale[0] = odd_scale(load_f16(step, 0), qs[1] >> 28, 0.125f);
    return out;
}

static const Format IQ2_XXS = {
    .type = 16,
    .block_values = 256,
    .block_bytes = 66,
    .max_q = CODEBOOK_MAX_Q,
    .bias = CODEBOOK_BIAS,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq2_xxs,
};
