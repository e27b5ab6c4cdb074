// Quantises an input as gemm/matvec.cuh does, and lays it out for a format's decoded runs.
#pragma once
#include "cores/arithmetic.h"
#include "cpu/quant.h"

// A step of an input to a quantised format. Every field has a lane for each run.
typedef struct {
    // The 16-bit levels that meet word i of `Runs.q`. If the format takes bytes, these are their
    // low and their high bytes. If not, they are the levels of its even and of its odd bytes.
    RowWords levels[8][2];
    RowWords scale;
    // These cover each half of a run if the format has two scales. If not, the first covers it all.
    RowWords sums[2];         // of the levels, as floats
    RowWords bias_shares[2];  // of the integer dot product
} InputStep;

// A step of an input to a format of floats.
typedef struct {
    float levels[STEP_VALUES];
    RowWords scale;
} FloatInputStep;

// Returns whether the format's products are of bytes, and not of 16-bit integers.
INLINE bool takes_bytes(const Format* format) {
    return format->max_q <= MAX_BYTE_WEIGHT;
}

INLINE void store_row(RowWords* to, Words words) {
    memcpy(to, &words, sizeof(RowWords));
}

// Quantises a step, with a run in each lane. Returns the runs' scales.
INLINE Floats quantize_runs(const float* x, Words levels[RUN_VALUES]) {
    Words values[RUN_VALUES];
    Floats abs_max = all_floats(MIN_INPUT_RANGE);
    for (int first = 0; first < RUN_VALUES; first += 4) {
        load_four_words(values + first, step_at(x + first), 0, RUN_VALUES * sizeof(float));
        UNROLL for (int i = 0; i < 4; i++) {
            // A NaN fails the comparison, so it is ignored, as in fmaxf.
            const Floats magnitude = (Floats)(values[first + i] & INT32_MAX);
            abs_max = select_floats(magnitude > abs_max, magnitude, abs_max);
        }
    }

    const Floats inv_scale = MAX_INPUT_LEVEL / abs_max;
    for (int i = 0; i < RUN_VALUES; i++) {
        const Floats rounded =
            fused_multiply_add((Floats)values[i], inv_scale, all_floats(INTEGER_ROUNDER));
        const Words level = (Words)rounded - bits_of_float(INTEGER_ROUNDER);
        // The low 16 bits of the GPU's NaN are all ones, which is level -1.
        levels[i] = level | (Words)(rounded != rounded);
    }
    return abs_max * (1.f / MAX_INPUT_LEVEL);
}

// Stores the levels that meet the four bytes of a word of weights.
INLINE void store_levels(const Format* format, RowWords to[2], const Words levels[4]) {
    const Words even = (levels[0] & 0xffff) | levels[2] << 16;
    const Words odd = (levels[1] & 0xffff) | levels[3] << 16;
    if (takes_bytes(format)) {
        store_row(&to[0], select_bits(all_words(0x00ff00ff), even, odd << 8));
        store_row(&to[1], select_bits(all_words(0x00ff00ff), even >> 8, odd));
    } else {
        store_row(&to[0], even);
        store_row(&to[1], odd);
    }
}

static void quantize_step(const Format* format, const float* x, InputStep* step) {
    Words levels[RUN_VALUES];
    store_row(&step->scale, (Words)quantize_runs(x, levels));

    Words sums[2] = {{0}, {0}};
    Words low_byte_sums[2] = {{0}, {0}};
    UNROLL for (int word = 0; word < 8; word++) {
        const int half = word / 4;
        Words met[4];
        UNROLL for (int byte = 0; byte < 4; byte++) {
            const int place = word % 4 * 4 + byte;
            met[byte] = levels[half * HALF_VALUES + (format->order ? format->order[place] : place)];
            sums[half] += met[byte];
            low_byte_sums[half] += met[byte] & 0xff;
        }
        store_levels(format, step->levels[word], met);
    }

    if (!format->two_scales) {
        sums[0] += sums[1];
        low_byte_sums[0] += low_byte_sums[1];
    }
    // With large weights, `dot_bytes` has already taken 128 off those that meet the low bytes.
    const uint32_t taken_off = takes_bytes(format) && format->max_q > INT8_MAX ? 128 : 0;
    for (int half = 0; half < 2; half++) {
        store_row(&step->sums[half], (Words)to_floats(sums[half]));
        store_row(&step->bias_shares[half],
                  sums[half] * (uint32_t)format->bias - low_byte_sums[half] * taken_off);
    }
}

static void quantize_float_step(const float* x, FloatInputStep* step) {
    Words levels[RUN_VALUES];
    store_row(&step->scale, (Words)quantize_runs(x, levels));

    for (int first = 0; first < RUN_VALUES; first += 4) {
        transpose_quads(levels + first);
        UNROLL for (int run = 0; run < STEP_RUNS; run++) {
            const Floats quads = to_floats(levels[first + run % QUAD_LANES]);
            const float* quad = (const float*)&quads + run / QUAD_LANES * QUAD_LANES;
            memcpy(step->levels + run * RUN_VALUES + first, quad, sizeof(Quad));
        }
    }
}

static void quantize_steps(const Format* format, const float* x, int columns, void* input) {
    for (int index = 0; index * STEP_VALUES < columns; index++) {
        const float* values = x + index * STEP_VALUES;
        const int remaining = columns - index * STEP_VALUES;
        float padded[STEP_VALUES];
        if (remaining < STEP_VALUES) {
            memset(padded, 0, sizeof(padded));
            memcpy(padded, values, remaining * sizeof(float));
            values = padded;
        }
        if (format->load_floats) {
            quantize_float_step(values, (FloatInputStep*)input + index);
        } else {
            quantize_step(format, values, (InputStep*)input + index);
        }
    }
}
