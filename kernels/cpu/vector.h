// The vectors that the matvec computes with, and the ways to load and rearrange them.
//
// As on the GPU, each 32-bit lane works on its own run of 32 values, so a run's dot product needs
// no sum across lanes. Eight lanes make a step of one row. An AVX-512 vector holds the same step of
// two rows. Four neighbouring lanes are a quad, which is as far as a cheap shuffle reaches.
//
// The operators are the compiler's vector extensions. What they cannot express is in vector/, with
// a file for each instruction set.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// Only inlined functions take vectors, so the calling convention for them does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

#define STEP_RUNS 8
#define QUAD_LANES 4

// Lists `lane(index, ...)` for the lanes of a vector.
#define EIGHT_LANES(lane, first, ...)                                                             \
    lane(first, __VA_ARGS__), lane(first + 1, __VA_ARGS__), lane(first + 2, __VA_ARGS__),         \
        lane(first + 3, __VA_ARGS__), lane(first + 4, __VA_ARGS__), lane(first + 5, __VA_ARGS__), \
        lane(first + 6, __VA_ARGS__), lane(first + 7, __VA_ARGS__)
#ifdef __AVX512F__
#define STEP_ROWS 2
#define EACH_LANE(lane, ...) EIGHT_LANES(lane, 0, __VA_ARGS__), EIGHT_LANES(lane, 8, __VA_ARGS__)
#else
#define STEP_ROWS 1
#define EACH_LANE(lane, ...) EIGHT_LANES(lane, 0, __VA_ARGS__)
#endif

#define LANES (STEP_ROWS * STEP_RUNS)
#define VECTOR_BYTES (4 * LANES)

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t RowWords __attribute__((vector_size(4 * STEP_RUNS)));
typedef uint16_t RowShorts __attribute__((vector_size(2 * STEP_RUNS)));
typedef uint32_t Quad __attribute__((vector_size(4 * QUAD_LANES)));

// Where a step's bytes start in each row. Offsets in the loads below count from there.
typedef struct {
    const uint8_t* rows[STEP_ROWS];
} Step;

// A table of 16-bit entries. tools/native/grids.py writes them.
typedef struct {
    int size;  // a power of two, from 256 to 2048
    const uint16_t* entries;
    // These hold the same entries, for AVX-512's permutations of bytes.
    const uint8_t* low_bytes;
    const uint8_t* high_bytes;
} Codebook;

#if defined(__AVX512F__)
#include "cpu/vector/avx512.h"
#elif defined(__AVX2__)
#include "cpu/vector/avx2.h"
#else
#include "cpu/vector/portable.h"
#endif

#define RUN_OF_LANE(lane, unused) ((lane) % STEP_RUNS)
// Each lane's run within the step.
#define RUN ((Words){EACH_LANE(RUN_OF_LANE, 0)})

// A pattern has a hexadecimal digit for each lane that it covers, with the first lane's on the
// left. A digit counts through `width` lanes of one vector, and on through those of another.
#define DIGIT(lane, width, pattern) ((pattern) >> 4 * ((width) - 1 - (lane) % (width)) & 15)
#define SOURCE_LANE(lane, width, pattern)                                 \
    ((lane) / (width) * (width) + DIGIT(lane, width, pattern) % (width) + \
     DIGIT(lane, width, pattern) / (width) * LANES)
// Rearranges each quad. Digits 0-3 are the lanes of a's quad, and 4-7 are those of b's.
#define SHUFFLE_QUADS(a, b, pattern) \
    __builtin_shufflevector(a, b, EACH_LANE(SOURCE_LANE, QUAD_LANES, pattern))
// Rearranges each row. Digits 0-7 are the lanes of a's row, and 8-f are those of b's.
#define SHUFFLE_ROWS(a, b, pattern) \
    __builtin_shufflevector(a, b, EACH_LANE(SOURCE_LANE, STEP_RUNS, pattern))

INLINE Words all_words(uint32_t value) {
    return (Words){0} + value;
}

INLINE Floats all_floats(float value) {
    return value - (Floats){0};
}

// Converts signed integers.
INLINE Floats to_floats(Words integers) {
    return __builtin_convertvector((Ints)integers, Floats);
}

// Takes the bits of `chosen` where `mask` has ones, and those of `other` elsewhere.
INLINE Words select_bits(Words mask, Words chosen, Words other) {
    return (chosen & mask) | (other & ~mask);
}

// Takes the lanes of `chosen` where a comparison holds, and those of `other` elsewhere.
INLINE Words select_words(Ints comparison, Words chosen, Words other) {
    return select_bits((Words)comparison, chosen, other);
}

INLINE Floats select_floats(Ints comparison, Floats chosen, Floats other) {
    return (Floats)select_words(comparison, (Words)chosen, (Words)other);
}

// Returns the byte of its quad that each lane's index names, as a word.
INLINE Words pick_byte(Words quads, Words index) {
    return shuffle_bytes(quads, index | 0x80808000u);
}

// Returns two bytes of its quad to each lane, as its low and its high 16 bits.
INLINE Words pick_bytes(Words quads, Words low_index, Words high_index) {
    return shuffle_bytes(quads, low_index | high_index << 16 | 0x80008000u);
}

// Transposes each quad of four vectors: word i of vector j becomes word j of vector i.
INLINE void transpose_quads(Words words[4]) {
    const Words front01 = SHUFFLE_QUADS(words[0], words[1], 0x0415);
    const Words back01 = SHUFFLE_QUADS(words[0], words[1], 0x2637);
    const Words front23 = SHUFFLE_QUADS(words[2], words[3], 0x0415);
    const Words back23 = SHUFFLE_QUADS(words[2], words[3], 0x2637);
    words[0] = SHUFFLE_QUADS(front01, front23, 0x0145);
    words[1] = SHUFFLE_QUADS(front01, front23, 0x2367);
    words[2] = SHUFFLE_QUADS(back01, back23, 0x0145);
    words[3] = SHUFFLE_QUADS(back01, back23, 0x2367);
}

// Gives word i of a's quad to the first two lanes of words[i], and that of b's to the other two.
INLINE void spread_quads(Words words[4], Words a, Words b) {
    words[0] = SHUFFLE_QUADS(a, b, 0x0044);
    words[1] = SHUFFLE_QUADS(a, b, 0x1155);
    words[2] = SHUFFLE_QUADS(a, b, 0x2266);
    words[3] = SHUFFLE_QUADS(a, b, 0x3377);
}

INLINE Words join_rows(const RowWords rows[STEP_ROWS]) {
#if STEP_ROWS == 2
    return __builtin_shufflevector(rows[0], rows[1], 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13,
                                   14, 15);
#else
    return rows[0];
#endif
}

// Returns a step whose rows are all the same.
INLINE Step step_at(const void* bytes) {
    Step step;
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        step.rows[row] = bytes;
    }
    return step;
}

// Loads a word for each run. They lie end to end.
INLINE Words load_words(Step step, int offset) {
    RowWords rows[STEP_ROWS];
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        memcpy(&rows[row], step.rows[row] + offset, sizeof(RowWords));
    }
    return join_rows(rows);
}

// Loads 16 bits for each run, as a word. They lie end to end.
INLINE Words load_shorts(Step step, int offset) {
    RowWords rows[STEP_ROWS];
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        RowShorts shorts;
        memcpy(&shorts, step.rows[row] + offset, sizeof(shorts));
        rows[row] = __builtin_convertvector(shorts, RowWords);
    }
    return join_rows(rows);
}

// Loads 16 bytes for a row's first quad, and those `stride` bytes further on for its second.
INLINE Words load_quads(Step step, int offset, int stride) {
    RowWords rows[STEP_ROWS];
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        Quad first;
        Quad second;
        memcpy(&first, step.rows[row] + offset, sizeof(Quad));
        memcpy(&second, step.rows[row] + offset + stride, sizeof(Quad));
        rows[row] = __builtin_shufflevector(first, second, 0, 1, 2, 3, 4, 5, 6, 7);
    }
    return join_rows(rows);
}

// Loads 32 bytes for each quad in the same way, as two halves.
INLINE void load_halves(Words halves[2], Step step, int offset, int stride) {
#ifdef __AVX512F__
    __m512i rows[STEP_ROWS];
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        const Step quads = {{step.rows[row], step.rows[row] + stride}};
        rows[row] = (__m512i)load_words(quads, offset);
        // This keeps the compiler from splitting the loads, which would take more shuffles.
        __asm__("" : "+v"(rows[row]));
    }
    halves[0] = (Words)_mm512_shuffle_i32x4(rows[0], rows[1], _MM_SHUFFLE(2, 0, 2, 0));
    halves[1] = (Words)_mm512_shuffle_i32x4(rows[0], rows[1], _MM_SHUFFLE(3, 1, 3, 1));
#else
    halves[0] = load_quads(step, offset, stride);
    halves[1] = load_quads(step, offset + sizeof(Quad), stride);
#endif
}

// Loads four words for each run. Those of the next run are `stride` bytes further on.
INLINE void load_four_words(Words words[4], Step step, int offset, int stride) {
    if (stride == sizeof(Quad)) {
        load_halves(words, step, offset, QUAD_LANES * stride);
        load_halves(words + 2, step, offset + 2 * stride, QUAD_LANES * stride);
    } else {
        UNROLL for (int run = 0; run < QUAD_LANES; run++) {
            words[run] = load_quads(step, offset + run * stride, QUAD_LANES * stride);
        }
    }
    transpose_quads(words);
}

// Loads two neighbouring FP16 values, each for all runs of a row.
INLINE void load_f16_pair(Floats pair[2], Step step, int offset) {
    RowWords rows[STEP_ROWS];
    UNROLL for (int row = 0; row < STEP_ROWS; row++) {
        uint32_t bits;
        memcpy(&bits, step.rows[row] + offset, sizeof(bits));
        rows[row] = __builtin_convertvector((RowShorts)((Quad){0} + bits), RowWords);
    }
    const Floats alternating = f16_to_floats(join_rows(rows));
    pair[0] = SHUFFLE_QUADS(alternating, alternating, 0x0022);
    pair[1] = SHUFFLE_QUADS(alternating, alternating, 0x1133);
}

// Loads one FP16 value for all runs of a row. Loading a pair is cheaper than loading 16 bits, and
// the pair that ends with this value is within the block, unless the value is the first.
INLINE Floats load_f16(Step step, int offset) {
    Floats pair[2];
    load_f16_pair(pair, step, offset == 0 ? 0 : offset - 2);
    return pair[offset == 0 ? 0 : 1];
}

// Loads the eight words of an input, which all rows share.
INLINE Words load_shared(const RowWords* words) {
    return load_words(step_at(words), 0);
}
