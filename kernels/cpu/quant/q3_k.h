// Decodes Q3_K, whose block quant/q3_k.cuh describes.
#pragma once
#include "cpu/quant.h"

INLINE Runs decode_q3_k(Step step) {
    Runs out;
    Words qs[2];
    load_halves(qs, step, 32, 32);
    UNROLL for (int half = 0; half < 2; half++) {
        Words* q = out.q + 4 * half;
        const Words hmask = load_quads(step, 16 * half, 0) >> (RUN / 4 * 4);
        UNROLL for (int run = 0; run < QUAD_LANES; run++) {
            const Words high = move_bits(hmask, run, 2) & 0x04040404;
            q[run] = (qs[half] >> (2 * run) & 0x03030303) | high;
        }
        transpose_quads(q);
    }

    // These are the block's last 16 bytes, in which the scales start at byte 2.
    const Words tail = load_quads(step, 94, 0);
    const Words low = pick_bytes(tail, 2 + RUN % 4 * 2, 3 + RUN % 4 * 2) >> (RUN / 4 * 4);
    const Words high = pick_bytes(tail, 10 + RUN % 2 * 2, 11 + RUN % 2 * 2) >> (RUN / 2 * 2);
    const Words scales = (low & 0x000f000f) | (high & 0x00030003) << 4;
    const Floats d = load_f16(step, 108);
    out.scale[0] = d * to_floats((scales & 0xffff) - 32);
    out.scale[1] = d * to_floats((scales >> 16) - 32);
    return out;
}

static const Format Q3_K = {
    .type = 11,
    .block_values = 256,
    .block_bytes = 110,
    .max_q = 7,
    .zero = 4,
    .two_scales = true,
    .decode = decode_q3_k,
};
