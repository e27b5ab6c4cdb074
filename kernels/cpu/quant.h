// The interface of a weight format on the CPU, and the bit tricks that formats share.
//
// Each header in cpu/quant/ defines a `Format`, whose `decode` unpacks a step: eight runs of 32
// values, which is one block of most types. It may read only that step's bytes. The header of the
// same name in quant/ is its twin on the GPU, and describes the block.
#pragma once
#include "cpu/vector.h"

#define RUN_VALUES 32
#define HALF_VALUES 16
#define STEP_VALUES (STEP_RUNS * RUN_VALUES)

// A decoded run in each lane. Value i is scale[i / 16] * (byte i of q - bias - zero) +
// offset[i / 16].
typedef struct {
    Words q[8];
    Floats scale[2];
    Floats offset[2];
} Runs;

typedef struct {
    int type;  // ggml's number
    int block_values;
    int block_bytes;
    // The largest byte of `Runs.q`. Smaller bytes allow cheaper products.
    int max_q;
    // What is added to the GPU's signed bytes to make them unsigned. It is taken off the integer
    // dot product, so it changes no rounding. A format whose bytes pass 127 must have one.
    int bias;
    // These three are ZERO, TWO_SCALES and HAS_OFFSET of the GPU's format.
    int zero;
    bool two_scales;
    bool has_offset;
    // Which of a half run's 16 values each byte of its four words holds. NULL is the plain order.
    const uint8_t* order;
    Runs (*decode)(Step step);
    // A format of floats has this in place of `decode`. It loads the eight values from `first` on.
    Floats (*load_floats)(Step step, int first);
} Format;

// The `order` in which byte j of word i is value 4 * j + i, as shifting packed values leaves them.
static const uint8_t TRANSPOSED_ORDER[HALF_VALUES] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                      2, 6, 10, 14, 3, 7, 11, 15};

INLINE Words low_nibbles(Words words) {
    return words & 0x0f0f0f0f;
}

INLINE Words high_nibbles(Words words) {
    return words >> 4 & 0x0f0f0f0f;
}

// Moves bit `from` of each byte to bit `to`, with its neighbours. The caller masks the result.
INLINE Words move_bits(Words words, int from, int to) {
    return from > to ? words >> (from - to) : words << (to - from);
}

// Loads 16 bytes for each run, whose low nibbles are values 0-15 and high nibbles values 16-31.
INLINE void load_nibbles(Words q[8], Step step, int offset, int stride) {
    Words words[4];
    load_four_words(words, step, offset, stride);
    UNROLL for (int i = 0; i < 4; i++) {
        q[i] = low_nibbles(words[i]);
        q[i + 4] = high_nibbles(words[i]);
    }
}

// Loads 64 bytes of 2-bit values, of which four runs share each 32 bytes.
INLINE void load_bit_pairs(Words q[8], Step step, int offset) {
    Words bytes[2];
    load_halves(bytes, step, offset, 32);
    UNROLL for (int half = 0; half < 2; half++) {
        spread_quads(q + 4 * half, bytes[half], bytes[half]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        q[i] = q[i] >> (RUN % 4 * 2) & 0x03030303;
    }
}

// Loads the first word of each block, for a type whose blocks are single runs.
INLINE Words load_block_heads(Step step, int block_bytes) {
    Words words[4];
    load_four_words(words, step, 0, block_bytes);
    return words[0];
}

// Loads nibbles like `load_nibbles`, and replaces each with one of 16 levels.
INLINE void load_levels(Words q[8], Step step, int offset, int stride, const uint8_t levels[16]) {
    Words words[4];
    load_four_words(words, step, offset, stride);
    UNROLL for (int i = 0; i < 4; i++) {
        q[i] = look_up_nibbles(levels, words[i]);
        q[i + 4] = look_up_nibbles(levels, words[i] >> 4);
    }
}
