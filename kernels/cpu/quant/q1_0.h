// Decodes Q1_0, whose block quant/q1_0.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q1_0(Step step) {
    // A quad's four runs are one block, and a run is a word.
    Runs out;
    const Words bits = load_quads(step, 2, 18);
    UNROLL for (int half = 0; half < 2; half++) {
        // Each of the half's four nibbles gets the low bits of a byte.
        const Words first_byte = RUN % QUAD_LANES * 4 + 2 * half;
        const Words bytes = pick_bytes(bits, first_byte, first_byte + 1);
        const Words nibbles = bytes | bytes << 4;
        UNROLL for (int i = 0; i < 4; i++) {
            out.q[4 * half + i] = move_bits(nibbles, i, 1) & 0x02020202;
        }
    }

    const Words head = load_quads(step, 0, 18);
    out.scale[0] = f16_to_floats(SHUFFLE_QUADS(head, head, 0x0000));
    return out;
}

static const Format Q1_0 = {
    .type = 41,
    .block_values = 128,
    .block_bytes = 18,
    .max_q = 2,
    .zero = 1,
    .order = TRANSPOSED_ORDER,
    .decode = decode_q1_0,
};
