// Decodes Q2_K, whose block quant/q2_k.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q2_k(Step step) {
    Runs out;
    load_bit_pairs(out.q, step, 16);
    const Words scales = load_shorts(step, 0);
    const Floats d = load_f16(step, 80);
    const Floats dmin = load_f16(step, 82);
    UNROLL for (int half = 0; half < 2; half++) {
        out.scale[half] = d * to_floats(scales >> (8 * half) & 15);
        out.offset[half] = -dmin * to_floats(scales >> (8 * half + 4) & 15);
    }
    return out;
}

static const Format Q2_K = {
    .type = 10,
    .block_values = 256,
    .block_bytes = 84,
    .max_q = 3,
    .two_scales = true,
    .has_offset = true,
    .decode = decode_q2_k,
};
