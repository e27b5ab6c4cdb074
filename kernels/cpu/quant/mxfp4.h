// Decodes MXFP4, whose block quant/mxfp4.cuh describes.
#pragma once
#include "cpu/quant.h"

// These are twice each E2M1 value, plus the bias. The scale is halved to match.
static const uint8_t E2M1_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE Runs decode_mxfp4(Step step) {
    Runs out;
    load_levels(out.q, step, 1, 17, E2M1_LEVELS);
    // The halved scale is 2^(exponent - 128). For the two least exponents that is subnormal.
    const Words exponent = load_block_heads(step, 17) & 255;
    const Words subnormal = (exponent + 1) << 21;
    out.scale[0] = (Floats)select_words((Ints)exponent < 2, subnormal, (exponent - 1) << 23);
    return out;
}

static const Format MXFP4 = {
    .type = 39,
    .block_values = 32,
    .block_bytes = 17,
    .max_q = 24,
    .bias = 12,
    .decode = decode_mxfp4,
};
