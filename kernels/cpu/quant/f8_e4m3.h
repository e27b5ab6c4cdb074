// Loads F8_E4M3 values, as quant/f8_e4m3.cuh does.
#pragma once
#include "cpu/quant.h"

typedef int8_t RowSignedBytes __attribute__((vector_size(STEP_RUNS)));
typedef int8_t SignedBytes __attribute__((vector_size(LANES)));
typedef int16_t SignedShorts __attribute__((vector_size(2 * LANES)));

INLINE Floats load_f8_e4m3_values(Step step, int first) {
    SignedBytes bytes;
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        memcpy((RowSignedBytes*)&bytes + row, step.rows[row] + first, sizeof(RowSignedBytes));
    }
    // Widening copies the sign into the top bits. The lower of those two is the exponent's.
    const SignedShorts widened = __builtin_convertvector(bytes, SignedShorts) * 128;
    const SignedShorts nan_bits = ((widened & 0x3f80) + 0x0080) & 0x4000;
    const SignedShorts bits = (widened & ~0x4000) | nan_bits;
    return 256.f * f16_to_floats(__builtin_convertvector(bits, Words));
}

static const Format F8_E4M3 = {
    .type = 43,
    .block_values = 1,
    .block_bytes = 1,
    .load_floats = load_f8_e4m3_values,
};
