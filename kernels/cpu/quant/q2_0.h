// Decodes Q2_0, whose block quant/q2_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q2_0(Step step) {
    // A quad's four runs are two blocks, and each half of a run is a word.
    Runs out;
    const Words first_qs = load_quads(step, 2, 36);
    const Words second_qs = load_quads(step, 20, 36);
    const Words halves[2] = {
        SHUFFLE_QUADS(first_qs, second_qs, 0x0246),
        SHUFFLE_QUADS(first_qs, second_qs, 0x1357),
    };
    UNROLL for (int i = 0; i < 8; i++) {
        out.q[i] = halves[i / 4] >> (i % 4 * 2) & 0x03030303;
    }

    const Words first_head = load_quads(step, 0, 36);
    const Words second_head = load_quads(step, 18, 36);
    out.scale[0] = f16_to_floats(SHUFFLE_QUADS(first_head, second_head, 0x0044));
    return out;
}

static const Format Q2_0 = {
    .type = 42,
    .block_values = 64,
    .block_bytes = 18,
    .max_q = 3,
    .zero = 1,
    .order = TRANSPOSED_ORDER,
    .decode = decode_q2_0,
};
