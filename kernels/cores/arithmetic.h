// The floating-point steps of a matvec that the GPU and the CPU must round alike. Both NVRTC and
// the C compiler read this file.
//
// NVRTC fuses a product with a following sum wherever it likes, so each rounding is spelled out.
// The C compiler gets -ffp-contract=off. Neither side flushes subnormal numbers to zero.
#pragma once

#ifdef __cplusplus
#define ON_BOTH_SIDES __forceinline__
#define rounded_mul __fmul_rn
#define rounded_add __fadd_rn
#define rounded_div __fdiv_rn
#define rounded_fma __fmaf_rn
#define bits_of_float __float_as_uint
#define float_of_bits __uint_as_float
#else
#include <stdbool.h>
#define ON_BOTH_SIDES static inline
#define rounded_mul(a, b) ((a) * (b))
#define rounded_add(a, b) ((a) + (b))
#define rounded_div(a, b) ((a) / (b))
#define rounded_fma __builtin_fmaf

union FloatBits {
    float value;
    unsigned bits;
};

static inline unsigned bits_of_float(float value) {
    return (union FloatBits){.value = value}.bits;
}

static inline float float_of_bits(unsigned bits) {
    return (union FloatBits){.bits = bits}.value;
}
#endif

// A matvec's input is quantised in runs of 32. A run's largest magnitude becomes this integer.
#define MAX_INPUT_LEVEL 32760.f
// A run of smaller values is scaled as if this were its largest.
#define MIN_INPUT_RANGE 1e-30f
// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in the low bits.
#define INTEGER_ROUNDER 12582912.f

// Returns 2^x to within two units in the last place. It clamps x to the normal exponents.
ON_BOTH_SIDES float portable_exp2(float x) {
    x = x > -126.f ? x : -126.f;
    x = x < 126.f ? x : 126.f;
    const float rounded = rounded_add(x, INTEGER_ROUNDER);
    const float whole = rounded_add(rounded, -INTEGER_ROUNDER);
    const float fraction = rounded_add(x, -whole);

    // This is a least-squares fit of 2^fraction between -1/2 and 1/2.
    float power = 0.00015370705f;
    power = rounded_fma(power, fraction, 0.0013399848f);
    power = rounded_fma(power, fraction, 0.009618374f);
    power = rounded_fma(power, fraction, 0.05550329f);
    power = rounded_fma(power, fraction, 0.24022648f);
    power = rounded_fma(power, fraction, 0.6931472f);
    power = rounded_fma(power, fraction, 1.f);

    const unsigned exponent_bits = (bits_of_float(rounded) + 127) << 23;
    return rounded_mul(power, float_of_bits(exponent_bits));
}

// Returns value * sigmoid(slope * value).
ON_BOTH_SIDES float swish(float value, float slope) {
    const float exponent = rounded_mul(rounded_mul(slope, -1.4426950408889634f), value);
    return rounded_div(value, rounded_add(1.f, portable_exp2(exponent)));
}

// Returns silu(gate) * up.
ON_BOTH_SIDES float swiglu(float gate, float up) {
    return rounded_mul(swish(gate, 1.f), up);
}

// The functions of gate and up. ntx_gds/backend/ops/activation.py defines them.
enum { GATE_SWIGLU, GATE_GEGLU, GATE_GPT_OSS };

// GELU's tanh form is swish with the slope GELU_SLOPE + GELU_CURVE * value^2.
#define GELU_SLOPE 1.5957691216057308f
#define GELU_CURVE 0.0713548162726009f

// Returns a function of gate and up, after it has clamped them. A `limit` of 0 means none.
ON_BOTH_SIDES float gated_activation(float gate, float up, int function, float limit) {
    if (limit > 0.f) {
        // Unlike fminf, these comparisons let a NaN through.
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up;
        up = up < -limit ? -limit : up;
    }
    if (function == GATE_GEGLU) {
        const float slope = rounded_fma(rounded_mul(gate, gate), GELU_CURVE, GELU_SLOPE);
        return rounded_mul(swish(gate, slope), up);
    }
    if (function == GATE_GPT_OSS) {
        return rounded_mul(swish(gate, 1.702f), rounded_add(up, 1.f));
    }
    return swiglu(gate, up);
}

// Turns a row's dot product into its result. Pass 1 for no scale, and 0 for no bias.
ON_BOTH_SIDES float scaled_and_biased(float dot, float scale, float bias) {
    return rounded_add(rounded_mul(scale, dot), bias);
}
