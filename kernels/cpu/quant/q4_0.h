// Decodes Q4_0, whose block quant/q4_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q4_0(Step step) {
    Runs out;
    load_nibbles(out.q, step, 2, 18);
    out.scale[0] = f16_to_floats(load_block_heads(step, 18));
    return out;
}

static const Format Q4_0 = {
    .type = 2,
    .block_values = 32,
    .block_bytes = 18,
    .max_q = 15,
    .zero = 8,
    .decode = decode_q4_0,
};
