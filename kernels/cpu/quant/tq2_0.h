// Decodes TQ2_0, whose block quant/tq2_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_tq2_0(Step step) {
    Runs out;
    load_bit_pairs(out.q, step, 0);
    out.scale[0] = load_f16(step, 64);
    return out;
}

static const Format TQ2_0 = {
    .type = 35,
    .block_values = 256,
    .block_bytes = 66,
    .max_q = 3,
    .zero = 1,
    .decode = decode_tq2_0,
};
