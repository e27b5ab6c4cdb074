// Decodes Q5_1, whose block quant/q5_1.cuh describes.
#pragma once
#include "cpu/quant/q5_0.h"

INLINE Runs decode_q5_1(Step step) {
    Runs out;
    Words header[4];
    load_four_words(header, step, 0, 24);
    load_nibbles(out.q, step, 8, 24);
    add_fifth_bits(out.q, header[1]);
    out.scale[0] = f16_to_floats(header[0]);
    out.offset[0] = f16_to_floats(header[0] >> 16);
    return out;
}

static const Format Q5_1 = {
    .type = 7,
    .block_values = 32,
    .block_bytes = 24,
    .max_q = 31,
    .has_offset = true,
    .decode = decode_q5_1,
};
