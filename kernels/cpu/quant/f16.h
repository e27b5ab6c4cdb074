// Loads FP16 values.
#pragma once
#include "cpu/quant.h"

INLINE Floats load_f16_values(Step step, int first) {
    return f16_to_floats(load_shorts(step, 2 * first));
}

static const Format F16 = {
    .type = 1,
    .block_values = 1,
    .block_bytes = 2,
    .load_floats = load_f16_values,
};
