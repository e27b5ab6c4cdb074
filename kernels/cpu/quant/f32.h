// Loads floats.
#pragma once
#include "cpu/quant.h"

INLINE Floats load_f32_values(Step step, int first) {
    return (Floats)load_words(step, 4 * first);
}

static const Format F32 = {
    .type = 0,
    .block_values = 1,
    .block_bytes = 4,
    .load_floats = load_f32_values,
};
