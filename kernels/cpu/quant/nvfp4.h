// Decodes NVFP4, whose block quant/nvfp4.cuh describes.
#pragma once
#include "cpu/quant/mxfp4.h"

#define E4M3_NAN 0x7f

INLINE Runs decode_nvfp4(Step step) {
    // A quad's four runs are two blocks.
    Runs out;
    Words qs[4];
    load_halves(qs, step, 4, 72);
    load_halves(qs + 2, step, 40, 72);
    transpose_quads(qs);
    UNROLL for (int i = 0; i < 4; i++) {
        const int word = i / 2 * 4 + i % 2;
        out.q[word] = look_up_nibbles(E2M1_LEVELS, qs[i]);
        out.q[word + 2] = look_up_nibbles(E2M1_LEVELS, qs[i] >> 4);
    }

    const Words first_block = load_quads(step, 0, 72);
    const Words second_block = load_quads(step, 36, 72);
    const Words scales = SHUFFLE_QUADS(first_block, second_block, 0x0044) >> (RUN % 2 * 16);
    UNROLL for (int half = 0; half < 2; half++) {
        // Shifted into the fields of an FP16 value, E4M3 reads 256 times too small, and the levels
        // are doubled. A NaN counts as zero.
        const Words bits = scales >> (8 * half) & 255;
        const Floats scale = 128.f * f16_to_floats((bits & 0x7f) << 7);
        out.scale[half] = select_floats(bits == E4M3_NAN, all_floats(0.f), scale);
    }
    return out;
}

static const Format NVFP4 = {
    .type = 40,
    .block_values = 64,
    .block_bytes = 36,
    .max_q = 24,
    .bias = 12,
    .two_scales = true,
    .decode = decode_nvfp4,
};
