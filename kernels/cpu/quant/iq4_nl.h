// Decodes IQ4_NL, whose block quant/iq4_nl.cuh describes.
#pragma once
#include "cpu/quant.h"

// These are -127, -104, ..., 89, 113, plus the bias.
static const uint8_t IQ4_LEVELS[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};

INLINE Runs decode_iq4_nl(Step step) {
    Runs out;
    load_levels(out.q, step, 2, 18, IQ4_LEVELS);
    out.scale[0] = f16_to_floats(load_block_heads(step, 18));
    return out;
}

static const Format IQ4_NL = {
    .type = 20,
    .block_values = 32,
    .block_bytes = 18,
    .max_q = 241,
    .bias = 128,
    .decode = decode_iq4_nl,
};
