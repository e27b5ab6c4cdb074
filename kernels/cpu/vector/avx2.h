// The vector operations for x86-64-v3. portable.h says what each one does.
#pragma once
#include <immintrin.h>

// With larger weights, so few products fit a 16-bit sum that `dot_shorts` is faster.
#define MAX_BYTE_WEIGHT 32

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats f16_to_floats(Words bits) {
    return _mm256_cvtph_ps((__m128i) __builtin_convertvector(bits, RowShorts));
}

INLINE Words shuffle_bytes(Words quads, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)quads, (__m256i)indices);
}

INLINE Words look_up_nibbles(const uint8_t table[16], Words bytes) {
    const __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
    return shuffle_bytes((Words)tables, bytes & 0x0f0f0f0f);
}

// Gathers are slow on many processors. Loading the indices from memory one by one is also faster
// than extracting them from a register, which the compiler would do but for `volatile`.
INLINE void look_up_entries(const Codebook* codebook, Words indices[2]) {
    volatile union {
        Shorts vector;
        uint16_t each[2 * LANES];
    } stored[2];

    UNROLL for (int i = 0; i < 2; i++) {
        stored[i].vector = (Shorts)indices[i] & (uint16_t)(codebook->size - 1);
    }
    UNROLL for (int i = 0; i < 2; i++) {
        Shorts found = {0};
        UNROLL for (int place = 0; place < 2 * LANES; place++) {
            found[place] = codebook->entries[stored[i].each[place]];
        }
        indices[i] = (Words)found;
    }
}

INLINE Words dot_shorts(Words weights, Words levels) {
    return (Words)_mm256_madd_epi16((__m256i)weights, (__m256i)levels);
}

// Returns each lane's dot product of `count` words of weights with as many of 16-bit levels, which
// come as their unsigned low bytes and their signed high bytes.
INLINE Words dot_bytes(const Words* weights, const Words* low, const Words* high, int count,
                       int max_weight) {
    const int fitting = INT16_MAX / (2 * UINT8_MAX * max_weight);
    const int terms = fitting >= count ? count : (fitting >= 4 ? 4 : 2);
    Words dot = {0};
    Shorts low_sum = {0};
    Shorts high_sum = {0};
    UNROLL for (int i = 0; i < count; i++) {
        low_sum += (Shorts)_mm256_maddubs_epi16((__m256i)low[i], (__m256i)weights[i]);
        high_sum += (Shorts)_mm256_maddubs_epi16((__m256i)weights[i], (__m256i)high[i]);
        if ((i + 1) % terms == 0) {
            dot += dot_shorts((Words)low_sum, (Words)_mm256_set1_epi16(1));
            low_sum = (Shorts){0};
        }
        // The high bytes are half as large, so twice as many of their products fit.
        if ((i + 1) % (2 * terms) == 0 || i + 1 == count) {
            dot += dot_shorts((Words)high_sum, (Words)_mm256_set1_epi16(256));
            high_sum = (Shorts){0};
        }
    }
    return dot;
}
