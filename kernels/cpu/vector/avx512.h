// The vector operations for x86-64-v4 with VNNI. portable.h and avx2.h say what each one does.
#pragma once
#include <immintrin.h>

// `dot_bytes` reads the weights both as signed and as unsigned bytes.
#define MAX_BYTE_WEIGHT INT8_MAX

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats f16_to_floats(Words bits) {
    typedef uint16_t Narrow __attribute__((vector_size(2 * LANES)));
    return _mm512_cvtph_ps((__m256i) __builtin_convertvector(bits, Narrow));
}

INLINE Words shuffle_bytes(Words quads, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)quads, (__m512i)indices);
}

// A permutation of two vectors looks up 64 entries. Each higher bit of the index then chooses
// between two results.
INLINE Words look_up_shorts(const uint16_t* table, int size, Words indices) {
    enum { VECTOR_ENTRIES = 32, PART_ENTRIES = 64, MAX_PARTS = 32 };

    __m512i found[MAX_PARTS];
    UNROLL for (int part = 0; part < size / PART_ENTRIES; part++) {
        const __m512i first = _mm512_loadu_si512(table + part * PART_ENTRIES);
        const __m512i second = _mm512_loadu_si512(table + part * PART_ENTRIES + VECTOR_ENTRIES);
        found[part] = _mm512_permutex2var_epi16(first, (__m512i)indices, second);
    }
    UNROLL for (int level = 0; level < __builtin_ctz(size / PART_ENTRIES); level++) {
        const int bit = PART_ENTRIES << level;
        const __mmask32 is_set = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(bit));
        UNROLL for (int part = 0; part < size / (2 * bit); part++) {
            found[part] = _mm512_mask_blend_epi16(is_set, found[2 * part], found[2 * part + 1]);
        }
    }
    return (Words)found[0];
}

INLINE Words dot_shorts(Words weights, Words levels) {
    return (Words)_mm512_madd_epi16((__m512i)weights, (__m512i)levels);
}

INLINE Words dot_bytes(const Words* weights, const Words* low, const Words* high, int count,
                       int max_weight) {
    (void)max_weight;  // The sums have 32 bits.
    __m512i low_sum = _mm512_setzero_si512();
    __m512i high_sum = _mm512_setzero_si512();
    UNROLL for (int i = 0; i < count; i++) {
        low_sum = _mm512_dpbusd_epi32(low_sum, (__m512i)low[i], (__m512i)weights[i]);
        high_sum = _mm512_dpbusd_epi32(high_sum, (__m512i)weights[i], (__m512i)high[i]);
    }
    return (Words)low_sum + ((Words)high_sum << 8);
}
