// Decodes Q8_0, whose block quant/q8_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q8_0(Step step) {
    Runs out;
    UNROLL for (int run = 0; run < QUAD_LANES; run++) {
        Words halves[2];
        load_halves(halves, step, 2 + run * 34, QUAD_LANES * 34);
        out.q[run] = halves[0];
        out.q[run + 4] = halves[1];
    }
    transpose_quads(out.q);
    transpose_quads(out.q + 4);
    UNROLL for (int i = 0; i < 8; i++) {
        out.q[i] ^= 0x80808080;
    }
    out.scale[0] = f16_to_floats(load_block_heads(step, 34));
    return out;
}

static const Format Q8_0 = {
    .type = 8,
    .block_values = 32,
    .block_bytes = 34,
    .max_q = 255,
    .bias = 128,
    .decode = decode_q8_0,
};
