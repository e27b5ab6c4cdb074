// A vector of floats, as wide as the instruction set's registers.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "cores/arithmetic.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define FLOAT_LANES 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
#include <immintrin.h>
#define FLOAT_LANES 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define FLOAT_LANES 4
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

// An array of vectors stays in registers only if the loops over it are unrolled.
#define UNROLL _Pragma("GCC unroll 32")

#define FLOAT_EXPONENT_BIAS 127
#define FLOAT_MANTISSA_BITS 23
#define EXP_DEGREE 7
// e^x grows no further above this, and is 0 below its negative. That keeps slow subnormal numbers
// out of later products.
#define MAX_EXP_INPUT 60.f

typedef float FloatVector __attribute__((vector_size(FLOAT_LANES * sizeof(float))));
typedef int32_t IntVector __attribute__((vector_size(sizeof(FloatVector))));

static inline FloatVector load_floats(const float* source) {
    FloatVector values;
    memcpy(&values, source, sizeof values);
    return values;
}

static inline FloatVector load_int8s(const uint8_t* source) {
    int8_t values __attribute__((vector_size(FLOAT_LANES)));
    memcpy(&values, source, sizeof values);
    return __builtin_convertvector(values, FloatVector);
}

// Loads one FP16 value, which must be finite or a NaN.
static inline float load_half(const uint8_t* source) {
    uint16_t bits;
    memcpy(&bits, source, sizeof bits);
    // Moved into a float's fields, the value is too small by the difference of the two biases.
    const unsigned magnitude = bits & 0x7fff;
    const float value = magnitude < 0x7c00 ? float_of_bits(magnitude << 13) * 0x1p112f : NAN;
    return bits & 0x8000 ? -value : value;
}

static inline FloatVector load_halves(const uint8_t* source) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void*)source));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const void*)source));
#else
    FloatVector values;
    for (int lane = 0; lane < FLOAT_LANES; lane++) {
        values[lane] = load_half(source + lane * sizeof(uint16_t));
    }
    return values;
#endif
}

static inline void store_floats(float* out, FloatVector values) {
    memcpy(out, &values, sizeof values);
}

static inline FloatVector repeat_float(float value) {
    return value - (FloatVector){0};
}

// Returns a * b + c, which is fused where the processor can do that.
static inline FloatVector multiply_add(FloatVector a, FloatVector b, FloatVector c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Takes the lanes of `chosen` where a comparison holds, and those of `other` elsewhere.
static inline FloatVector select_lanes(IntVector comparison, FloatVector chosen,
                                       FloatVector other) {
    return (FloatVector)(((IntVector)chosen & comparison) | ((IntVector)other & ~comparison));
}

// Returns e^x in each lane, as 2^whole * e^rest. A NaN stays one.
static inline FloatVector exp_floats(FloatVector x) {
    const IntVector is_negligible = x < -MAX_EXP_INPUT;
    x = select_lanes(x > MAX_EXP_INPUT, repeat_float(MAX_EXP_INPUT), x);
    x = select_lanes(is_negligible, repeat_float(0.f), x);
    const FloatVector rounded = x * (float)M_LOG2E + INTEGER_ROUNDER;
    const FloatVector whole = rounded - INTEGER_ROUNDER;
    const FloatVector rest = multiply_add(whole, repeat_float(-M_LN2), x);

    // This is the Taylor series, 1 + rest * (1 + rest / 2 * (1 + ...)).
    FloatVector power = repeat_float(1.f);
    UNROLL for (int degree = EXP_DEGREE; degree > 0; degree--) {
        power = multiply_add(rest * (1.f / degree), power, repeat_float(1.f));
    }

    const IntVector exponent = ((IntVector)rounded + FLOAT_EXPONENT_BIAS) & UINT8_MAX;
    const FloatVector two_to_whole = (FloatVector)(exponent << FLOAT_MANTISSA_BITS);
    return select_lanes(is_negligible, repeat_float(0.f), power * two_to_whole);
}

static inline FloatVector max_floats(FloatVector a, FloatVector b) {
    return select_lanes(a > b, a, b);
}

static inline float max_lane(FloatVector values) {
    UNROLL for (int count = FLOAT_LANES / 2; count > 0; count /= 2) {
        const FloatVector evens = __builtin_shufflevector(values, values, EVEN_LANES);
        const FloatVector odds = __builtin_shufflevector(values, values, ODD_LANES);
        values = max_floats(evens, odds);
    }
    return values[0];
}

static inline float sum_lanes(FloatVector values) {
    float sum = 0.f;
    for (int lane = 0; lane < FLOAT_LANES; lane++) {
        sum += values[lane];
    }
    return sum;
}

// Returns the sum of vector i's lanes in lane i. It overwrites the vectors.
static inline FloatVector sum_each(FloatVector vectors[FLOAT_LANES]) {
    UNROLL for (int count = FLOAT_LANES / 2; count > 0; count /= 2) {
        UNROLL for (int i = 0; i < count; i++) {
            const FloatVector a = vectors[2 * i];
            const FloatVector b = vectors[2 * i + 1];
            const FloatVector evens = __builtin_shufflevector(a, b, EVEN_LANES);
            const FloatVector odds = __builtin_shufflevector(a, b, ODD_LANES);
            vectors[i] = evens + odds;
        }
    }
    return vectors[0];
}

// Returns the dot product of two arrays of any length.
static inline float dot_floats(const float* a, const float* b, int length) {
    FloatVector sums = {0};
    int i = 0;
    for (; i + FLOAT_LANES <= length; i += FLOAT_LANES) {
        sums = multiply_add(load_floats(a + i), load_floats(b + i), sums);
    }
    float sum = sum_lanes(sums);
    for (; i < length; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}
