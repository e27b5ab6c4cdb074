// Decodes Q4_1, whose block quant/q4_1.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q4_1(Step step) {
    Runs out;
    load_nibbles(out.q, step, 4, 20);
    const Words d_and_m = load_block_heads(step, 20);
    out.scale[0] = f16_to_floats(d_and_m);
    out.offset[0] = f16_to_floats(d_and_m >> 16);
    return out;
}

static const Format Q4_1 = {
    .type = 3,
    .block_values = 32,
    .block_bytes = 20,
    .max_q = 15,
    .has_offset = true,
    .decode = decode_q4_1,
};
