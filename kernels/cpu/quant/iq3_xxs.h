// Decodes IQ3_XXS, whose block quant/iq3_xxs.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq3_xxs.h"

static const uint8_t IQ3_XXS_LEVELS[16] = {SIGNED_LEVELS(4, 12, 20, 28, 36, 44, 52, 62)};

INLINE Runs decode_iq3_xxs(Step step) {
    Runs out;
    Words qs[2];
    load_two_words(qs, step, 2);
    const Words signs_and_scale = load_words(step, 66);
    UNROLL for (int half = 0; half < 2; half++) {
        const Words signs = unpack_signs(signs_and_scale, half);
        Words ranks[2] = {qs[half], qs[half] >> 8};
        look_up_entries(&IQ3_XXS_GRID, ranks);
        UNROLL for (int i = 0; i < 2; i++) {
            decode_ranks(out.q + 4 * half + 2 * i, ranks[i], signs >> (4 * i), IQ3_XXS_LEVELS);
        }
    }
    out.scale[0] = odd_scale(load_f16(step, 0), signs_and_scale >> 28, 0.25f);
    return out;
}

static const Format IQ3_XXS = {
    .type = 18,
    .block_values = 256,
    .block_bytes = 98,
    .max_q = CODEBOOK_MAX_Q,
    .bias = CODEBOOK_BIAS,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq3_xxs,
};
