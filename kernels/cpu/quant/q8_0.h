// Decodes Q8_0, whose block quant/q8_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q8_0(Step step) {
    Runs out;
    load_four_words(out.q, step, 2, 34);
    load_four_words(out.q + 4, step, 18, 34);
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
