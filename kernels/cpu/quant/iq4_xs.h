// Decodes IQ4_XS, whose block quant/iq4_xs.cuh describes.
#pragma once
#include "cpu/quant/iq4_nl.h"

INLINE Runs decode_iq4_xs(Step step) {
    Runs out;
    load_levels(out.q, step, 8, 16, IQ4_LEVELS);
    const Words header = load_quads(step, 0, 0);
    const Words scale_l = SHUFFLE_QUADS(header, header, 0x1111) >> (4 * RUN) & 15;
    const Words scale_h = SHUFFLE_QUADS(header, header, 0x0000) >> (12 + 2 * RUN) & 0x30;
    out.scale[0] = load_f16(step, 0) * to_floats((scale_l | scale_h) - 32);
    return out;
}

static const Format IQ4_XS = {
    .type = 23,
    .block_values = 256,
    .block_bytes = 136,
    .max_q = 241,
    .bias = 128,
    .decode = decode_iq4_xs,
};
