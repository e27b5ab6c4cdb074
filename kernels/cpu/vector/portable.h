// The vector operations for any little-endian processor. They also specify those of the others.
#pragma once
#ifdef __aarch64__
#include <arm_neon.h>
#endif

// `dot_bytes` takes weights up to this value. Here it takes none, and `dot_shorts` does the work.
#define MAX_BYTE_WEIGHT 0

// Returns a * b + c, rounded once.
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    }
    return c;
}

// Converts the low 16 bits of each lane from FP16.
INLINE Floats f16_to_floats(Words bits) {
    const Words sign = (bits & 0x8000) << 16;
    const Words magnitude = bits & 0x7fff;
    const Words exponent = magnitude >> 10;
    const Words normal = (magnitude << 13) + ((127 - 15) << 23);
    const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
    const Words is_subnormal = (Words)(exponent == 0);
    const Words infinite_exponent = (Words)(exponent == 31) & 0x7f800000;
    return (Floats)(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal) |
                    infinite_exponent);
}

// Replaces each index with that byte of its quad, or with zero if its top bit is set. The indices
// are constants, so the compiler makes a shuffle of this.
INLINE Words shuffle_bytes(Words quads, Words indices) {
    const Bytes places = (Bytes)indices & 15;
    Bytes found = {0};
    UNROLL for (int i = 0; i < VECTOR_BYTES; i++) {
        found[i] = ((Bytes)quads)[i / 16 * 16 + places[i]];
    }
    return (Words)found & (Words)((Bytes)indices < 128);
}

// Replaces each byte with the entry of a table that its low nibble names.
INLINE Words look_up_nibbles(const uint8_t table[16], Words bytes) {
    uint8_t found[VECTOR_BYTES];
    bytes &= 0x0f0f0f0f;
    memcpy(found, &bytes, sizeof(found));
#ifdef __aarch64__
    UNROLL for (int i = 0; i < VECTOR_BYTES; i += 16) {
        vst1q_u8(found + i, vqtbl1q_u8(vld1q_u8(table), vld1q_u8(found + i)));
    }
#else
    // Unrolled further, this would take each byte out of its register and put it back.
    _Pragma("GCC unroll 4") for (int i = 0; i < VECTOR_BYTES; i++) {
        found[i] = table[found[i]];
    }
#endif
    memcpy(&bytes, found, sizeof(found));
    return bytes;
}

// Replaces each 16-bit index of two vectors with its entry. Bits above an index are ignored.
INLINE void look_up_entries(const Codebook* codebook, Words indices[2]) {
    uint16_t found[4 * LANES];
    memcpy(found, indices, sizeof(found));
    for (int i = 0; i < 4 * LANES; i++) {
        found[i] = codebook->entries[found[i] & (codebook->size - 1)];
    }
    memcpy(indices, found, sizeof(found));
}

// Returns each lane's dot product of two signed 16-bit weights with two such levels.
INLINE Words dot_shorts(Words weights, Words levels) {
    typedef int16_t Signed __attribute__((vector_size(VECTOR_BYTES)));
    typedef int32_t Products __attribute__((vector_size(2 * VECTOR_BYTES)));
    const Products products = __builtin_convertvector((Signed)weights, Products) *
                              __builtin_convertvector((Signed)levels, Products);
    const Ints even = __builtin_shufflevector(products, products, 0, 2, 4, 6, 8, 10, 12, 14);
    const Ints odd = __builtin_shufflevector(products, products, 1, 3, 5, 7, 9, 11, 13, 15);
    return (Words)even + (Words)odd;
}
