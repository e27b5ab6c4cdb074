// Decodes TQ1_0, whose block quant/tq1_0.cuh describes.
#pragma once
#include "cpu/quant.h"

// Returns trit n of each byte, given `power` = 3^n. A byte is a fraction in base 3. Multiplying it
// by 3^n drops n trits, and the next trit is what a further 3 carries out.
INLINE Words extract_trits(Words bytes, Shorts power) {
    const Shorts even = ((Shorts)bytes * power & 255) * 3;
    const Shorts odd = (((Shorts)bytes >> 8) * power & 255) * 3;
    return (Words)(even >> 8 | (odd & 0xff00));
}

INLINE Runs decode_tq1_0(Step step) {
    static const uint8_t POWERS_OF_THREE[16] = {1, 3, 9, 27, 81};
    Runs out;
    Words late[4];
    const Words late_bytes = load_quads(step, 32, 0);
    spread_quads(late, late_bytes, late_bytes);
    const Words last_bytes = load_quads(step, 36, 0);
    const Words qh = SHUFFLE_QUADS(last_bytes, last_bytes, 0x3333);
    UNROLL for (uint32_t half = 0; half < 2; half++) {
        Words early[4];
        const Words early_bytes = load_quads(step, 16 * half, 0);
        spread_quads(early, early_bytes, early_bytes);
        const Ints from_qh = 2 * RUN + half == 15;
        const Words qs_trit = select_words(RUN < 5, RUN, 2 * (RUN - 5) + half);
        UNROLL for (int i = 0; i < 4; i++) {
            const Words qs = select_words(RUN < 5, early[i], late[i]);
            const Words trit = select_words(from_qh, all_words(i), qs_trit);
            const Words power = pick_bytes(load_quads(step_at(POWERS_OF_THREE), 0, 0), trit, trit);
            out.q[4 * half + i] = extract_trits(select_words(from_qh, qh, qs), (Shorts)power);
        }
    }
    out.scale[0] = load_f16(step, 52);
    return out;
}

static const Format TQ1_0 = {
    .type = 34,
    .block_values = 256,
    .block_bytes = 54,
    .max_q = 2,
    .zero = 1,
    .decode = decode_tq1_0,
};
