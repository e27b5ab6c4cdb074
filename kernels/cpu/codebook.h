// What the formats with a codebook (ggml's "grid") share.
//
// A codebook here has 16 bits an entry, so that AVX-512 can search it with permutations. An entry
// holds the rank of each value among the type's few magnitudes. Values 0-3 are in its nibbles, from
// the highest down. In an entry of eight values the ranks have two bits, and values 4-7 are in the
// upper two bits of the nibbles. tools/native/grids.py packs them.
//
// Each 16 bits of a lane stand for eight values, so a lane decodes half a run at a time.
#pragma once
#include "cpu/quant.h"

#define CODEBOOK_BIAS 64
#define CODEBOOK_MAX_Q 127

// The order in which `decode_ranks` leaves the values.
static const uint8_t CODEBOOK_ORDER[HALF_VALUES] = {3, 1, 11, 9,  2, 0, 10, 8,
                                                    7, 5, 15, 13, 6, 4, 14, 12};

// Lists the levels of eight ranks, and then those of their negatives.
#define SIGNED_LEVELS(...) WITH_SIGN(+, __VA_ARGS__), WITH_SIGN(-, __VA_ARGS__)
#define WITH_SIGN(sign, a, b, c, d, e, f, g, h)                                             \
    CODEBOOK_BIAS sign a, CODEBOOK_BIAS sign b, CODEBOOK_BIAS sign c, CODEBOOK_BIAS sign d, \
        CODEBOOK_BIAS sign e, CODEBOOK_BIAS sign f, CODEBOOK_BIAS sign g, CODEBOOK_BIAS sign h

// The levels repeat, because the bit above a 2-bit rank belongs to another value.
static const uint8_t IQ2_LEVELS[16] = {SIGNED_LEVELS(8, 25, 43, 0, 8, 25, 43, 0)};

// Turns four ranks and the low four sign bits of each 16 bits into levels, in q[0] and q[1].
INLINE void decode_ranks(Words q[2], Words ranks, Words signs, const uint8_t levels[16]) {
    // The product has four copies of the signs, and a different sign at the top of each nibble.
    const Words spread_signs = (Words)((Shorts)(signs & 0x000f000f) * 0x8421);
    const Words nibbles = select_bits(all_words(0x88888888), spread_signs, ranks);
    q[0] = look_up_nibbles(levels, nibbles);
    q[1] = look_up_nibbles(levels, nibbles >> 4);
}

// Decodes half a run from two entries of eight values, and eight sign bits for each.
INLINE void decode_entries(Words q[4], Words entries, Words signs, const uint8_t levels[16]) {
    decode_ranks(q, entries, signs, levels);
    decode_ranks(q + 2, entries >> 2, signs >> 4, levels);
}

// Extends the seven sign bits in each 16 bits with an eighth, which makes the minus signs even.
INLINE Words with_parity(Words signs) {
    static const uint8_t EIGHTH_BIT[16] = {0,   128, 128, 0,   128, 0,   0,   128,
                                           128, 0,   0,   128, 0,   128, 128, 0};
    return signs | look_up_nibbles(EIGHTH_BIT, signs ^ (Words)((Shorts)signs >> 4));
}

// Returns half a run's signs, from a word that starts with 4 x 7 sign bits.
INLINE Words unpack_signs(Words word, int half) {
    const Words first = word >> (14 * half) & 0x0000007f;
    const Words second = move_bits(word, 14 * half + 7, 16) & 0x007f0000;
    return with_parity(first | second);
}

// Returns the two bytes of each lane that belong to half a run, each in 16 bits.
INLINE Words bytes_of_half(Words words, int half) {
    const Words first = RUN % 4 * 4 + (uint32_t)(2 * half);
    return pick_bytes(words, first, first + 1);
}

// Loads two words for each run. They lie end to end.
INLINE void load_two_words(Words words[2], Step step, int offset) {
    Words halves[2];
    load_halves(halves, step, offset, 32);
    words[0] = SHUFFLE_QUADS(halves[0], halves[1], 0x0246);
    words[1] = SHUFFLE_QUADS(halves[0], halves[1], 0x1357);
}

// Returns d * (2 * scale + 1) * unit. Like the GPU's form of it, this rounds nothing.
INLINE Floats odd_scale(Floats d, Words scale, float unit) {
    return d * unit * to_floats(2 * scale + 1);
}
