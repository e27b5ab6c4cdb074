// The vector operations for x86-64-v4 with VNNI and VBMI. portable.h and avx2.h say what each does.
#pragma once
#include <immintrin.h>

#define MAX_BYTE_WEIGHT UINT8_MAX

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

INLINE Words look_up_nibbles(const uint8_t table[16], Words bytes) {
    const __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
    // The two further bits that this reads only choose among copies of the table.
    return (Words)_mm512_permutexvar_epi8((__m512i)bytes, tables);
}

// Chooses among the results of a search in each of `count` parts of a codebook. The low bits of a
// byte of `parts` say which part has its entry.
INLINE __m512i choose_part(__m512i* found, int count, __m512i parts) {
    const int levels = __builtin_ctz(count);
    UNROLL for (int level = 0; level < levels; level++) {
        const __mmask64 is_odd = _mm512_test_epi8_mask(parts, _mm512_set1_epi8(1 << level));
        const int pairs = count >> (level + 1);
        UNROLL for (int i = 0; i < pairs; i++) {
            found[i] = _mm512_mask_blend_epi8(is_odd, found[2 * i], found[2 * i + 1]);
        }
    }
    return found[0];
}

// Looks up bytes in a table of `size`, given the low and the high byte of each index.
INLINE Shorts search_bytes(const uint8_t* table, int size, __m512i low, __m512i high) {
    enum { PART_BYTES = 256, MAX_PARTS = 8 };

    __m512i found[MAX_PARTS];
    UNROLL for (int part = 0; part < size / PART_BYTES; part++) {
        // A permutation looks up 64 bytes. Each overwrites the results of the indices that reach
        // it.
        const uint8_t* bytes = table + part * PART_BYTES;
        found[part] = _mm512_permutexvar_epi8(low, _mm512_load_si512(bytes));
        UNROLL for (int first = VECTOR_BYTES; first < PART_BYTES; first += VECTOR_BYTES) {
            __mmask64 reaches = _mm512_cmpge_epu8_mask(low, _mm512_set1_epi8(first));
            // This keeps the compiler from inverting the mask, which would cost it a blend.
            __asm__("" : "+k"(reaches));
            const __m512i vector = _mm512_load_si512(bytes + first);
            found[part] = _mm512_mask_permutexvar_epi8(found[part], reaches, low, vector);
        }
    }
    return (Shorts)choose_part(found, size / PART_BYTES, high);
}

INLINE void look_up_entries(const Codebook* codebook, Words indices[2]) {
    const Shorts first = (Shorts)indices[0];
    const Shorts second = (Shorts)indices[1];
    const __m512i low = (__m512i)((first & 0x00ff) | second << 8);
    const __m512i high = (__m512i)(first >> 8 | (second & 0xff00));
    const Shorts low_bytes = search_bytes(codebook->low_bytes, codebook->size, low, high);
    const Shorts high_bytes = search_bytes(codebook->high_bytes, codebook->size, low, high);
    indices[0] = (Words)((low_bytes & 0x00ff) | high_bytes << 8);
    indices[1] = (Words)(low_bytes >> 8 | (high_bytes & 0xff00));
}

INLINE Words dot_shorts(Words weights, Words levels) {
    return (Words)_mm512_madd_epi16((__m512i)weights, (__m512i)levels);
}

// The low bytes multiply signed weights. So if a weight may pass INT8_MAX, they multiply each
// weight less 128, and the caller makes up for that.
INLINE Words dot_bytes(const Words* weights, const Words* low, const Words* high, int count,
                       int max_weight) {
    const uint32_t flip = max_weight > INT8_MAX ? 0x80808080 : 0;
    __m512i low_sum = _mm512_setzero_si512();
    __m512i high_sum = _mm512_setzero_si512();
    UNROLL for (int i = 0; i < count; i++) {
        low_sum = _mm512_dpbusd_epi32(low_sum, (__m512i)low[i], (__m512i)(weights[i] ^ flip));
        high_sum = _mm512_dpbusd_epi32(high_sum, (__m512i)weights[i], (__m512i)high[i]);
    }
    return (Words)low_sum + ((Words)high_sum << 8);
}
