// Decodes Q6_K, whose block quant/q6_k.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q6_k(Step step) {
    Runs out;
    Words ql[2][2];
    Words qh[2];
    load_halves(ql[0], step, 0, 64);
    load_halves(ql[1], step, 32, 64);
    load_halves(qh, step, 128, 32);
    UNROLL for (int half = 0; half < 2; half++) {
        Words* q = out.q + 4 * half;
        UNROLL for (int run = 0; run < QUAD_LANES; run++) {
            const Words low = low_nibbles(ql[run % 2][half] >> (run / 2 * 4));
            q[run] = low | (move_bits(qh[half], 2 * run, 4) & 0x30303030);
        }
        transpose_quads(q);
    }
    const Words scales = load_shorts(step, 192);
    const Floats d = load_f16(step, 208);
    UNROLL for (int half = 0; half < 2; half++) {
        const Ints scale = (Ints)(scales << (24 - 8 * half)) >> 24;
        out.scale[half] = d * to_floats((Words)scale);
    }
    return out;
}

static const Format Q6_K = {
    .type = 14,
    .block_values = 256,
    .block_bytes = 210,
    .max_q = 63,
    .zero = 32,
    .two_scales = true,
    .decode = decode_q6_k,
};
