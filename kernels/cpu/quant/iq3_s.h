// Decodes IQ3_S, whose block quant/iq3_s.cuh describes.
#pragma once
#include "cpu/codebook.h"
#include "grids/iq3_s.h"

static const uint8_t IQ3_S_LEVELS[16] = {SIGNED_LEVELS(1, 3, 5, 7, 9, 11, 13, 15)};

INLINE Runs decode_iq3_s(Step step) {
    Runs out;
    Words qs[2];
    load_two_words(qs, step, 2);
    const Words qh = pick_byte(load_quads(step, 66, 0), RUN);
    // The entry in a lane's high 16 bits is two after that in its low ones.
    const Words ninth_bits = qh << 8 | qh << 22;
    const Words all_signs = load_words(step, 74);
    UNROLL for (int half = 0; half < 2; half++) {
        const Words signs = bytes_of_half(all_signs, half);
        Words ranks[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const Words high_bits = ninth_bits >> (4 * half + i);
            ranks[i] = select_bits(all_words(0x00ff00ff), qs[half] >> (8 * i), high_bits);
        }
        look_up_entries(&IQ3_S_GRID, ranks);
        UNROLL for (int i = 0; i < 2; i++) {
            decode_ranks(out.q + 4 * half + 2 * i, ranks[i], signs >> (4 * i), IQ3_S_LEVELS);
        }
    }
    // The scales are the last word of the block's last 16 bytes.
    const Words tail = load_quads(step, 94, 0);
    const Words scale = SHUFFLE_QUADS(tail, tail, 0x3333) >> (4 * RUN) & 15;
    out.scale[0] = odd_scale(load_f16(step, 0), scale, 1.f);
    return out;
}

static const Format IQ3_S = {
    .type = 21,
    .block_values = 256,
    .block_bytes = 110,
    .max_q = CODEBOOK_MAX_Q,
    .bias = CODEBOOK_BIAS,
    .order = CODEBOOK_ORDER,
    .decode = decode_iq3_s,
};
