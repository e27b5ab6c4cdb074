// Decodes Q2_K, whose block quant/q2_k.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q2_k(Step step) {
    Runs out;
    load_bit_pairs(out.q, step, 16);
    const Words scales = load_shorts(step, 0);
    Floats d_and_dmin[2];
    load_f16_pair(d_and_dmin, step, 80);
    UNROLL for (int half = 0; half < 2; half++) {
        out.scale[half] = d_and_dmin[0] * to_floats(scales >> (8 * half) & 15);
        out.offset[half] = -d_and_dmin[1] * to_floats(scales >> (8 * half + 4) & 15);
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
