// Decodes Q5_0, whose block quant/q5_0.cuh describes.
#pragma once
#include "cpu/quant.h"

// Adds bit i of `qh` to value i, as its fifth bit. Q5_1 shares this.
INLINE void add_fifth_bits(Words q[8], Words qh) {
    UNROLL for (int i = 0; i < 8; i++) {
        const Words repeated_byte = shuffle_bytes(qh, (RUN % 4 * 4 + (uint32_t)i / 2) * 0x01010101);
        const Bytes bits = (Bytes)(repeated_byte & 0x08040201u << (i % 2 * 4));
        q[i] = (Words)((Bytes)q[i] + ((Bytes)(bits != 0) & 16));
    }
}

INLINE Runs decode_q5_0(Step step) {
    Runs out;
    Words header[4];
    load_four_words(header, step, 0, 22);
    load_nibbles(out.q, step, 6, 22);
    add_fifth_bits(out.q, header[0] >> 16 | header[1] << 16);
    out.scale[0] = f16_to_floats(header[0]);
    return out;
}

static const Format Q5_0 = {
    .type = 6,
    .block_values = 32,
    .block_bytes = 22,
    .max_q = 31,
    .zero = 16,
    .decode = decode_q5_0,
};
