// Loads BF16 values, which are the upper 16 bits of floats.
#pragma once
#include "cpu/quant.h"

INLINE Floats load_bf16_values(Step step, int first) {
    return (Floats)(load_shorts(step, 2 * first) << 16);
}

static const Format BF16 = {
    .type = 30,
    .block_values = 1,
    .block_bytes = 2,
    .load_floats = load_bf16_values,
};
