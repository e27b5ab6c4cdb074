// Decodes Q5_K, whose block quant/q5_k.cuh describes.
#pragma once
#include "cpu/quant/q4_k.h"

INLINE Runs decode_q5_k(Step step) {
    Runs out;
    Words qs[2][2];
    load_halves(qs[0], step, 48, 64);
    load_halves(qs[1], step, 80, 64);
    UNROLL for (int half = 0; half < 2; half++) {
        Words* q = out.q + 4 * half;
        const Words qh = load_quads(step, 16 + 16 * half, 0) >> (RUN / 4 * 4);
        UNROLL for (int run = 0; run < QUAD_LANES; run++) {
            const Words low = low_nibbles(qs[run / 2][half] >> (run % 2 * 4));
            q[run] = low | (move_bits(qh, run, 4) & 0x10101010);
        }
        transpose_quads(q);
    }
    decode_scales_and_minimums(&out, step);
    return out;
}

static const Format Q5_K = {
    .type = 13,
    .block_values = 256,
    .block_bytes = 176,
    .max_q = 31,
    .has_offset = true,
    .decode = decode_q5_k,
};
