// The matvec's loops, which are inlined once for each format.
//
// The floating-point steps are those of gemm/matvec.cuh, in its order. The 32 lanes of its warp are
// four vectors of sums here, which a row's steps take in turn.
#pragma once
#include <stddef.h>

#include "cpu/input.h"

// How far ahead of the arithmetic the weights are prefetched, over all rows of a step.
#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 4096
#endif
// The third argument of __builtin_prefetch: 3 fetches into the L1 cache, and 2 into L2.
#ifndef PREFETCH_LOCALITY
#define PREFETCH_LOCALITY 3
#endif

#define CACHE_LINE_BYTES 64
#define WARP_STEPS 4
// A step is decoded once for this many inputs.
#define MAX_GROUP_INPUTS 8
#define MAX_STEP_BYTES (STEP_VALUES * sizeof(float))

// The arguments of `dot_rows`, for at least one row and at most MAX_GROUP_INPUTS inputs.
typedef struct {
    const uint8_t* rows;
    int num_rows;
    int columns;
    const void* const* inputs;
    int num_inputs;
    float* dots;
    size_t dots_stride;
} Product;

INLINE size_t bytes_of(const Format* format, int values) {
    return (size_t)(values / format->block_values) * format->block_bytes;
}

// Returns the integer dot products of `count` words of each run, from word `first` on.
INLINE Words dot_words(const Format* format, const Runs* runs, const InputStep* input, int first,
                       int count) {
    const Words* weights = runs->q + first;
    Words levels[2][8];
    UNROLL for (int i = 0; i < count; i++) {
        levels[0][i] = load_shared(&input->levels[first + i][0]);
        levels[1][i] = load_shared(&input->levels[first + i][1]);
    }
#if MAX_BYTE_WEIGHT > 0
    if (takes_bytes(format)) {
        return dot_bytes(weights, levels[0], levels[1], count, format->max_q);
    }
#else
    (void)format;
#endif
    Words dot = {0};
    UNROLL for (int i = 0; i < count; i++) {
        dot += dot_shorts(weights[i] & 0x00ff00ff, levels[0][i]);
        dot += dot_shorts((Words)((Shorts)weights[i] >> 8), levels[1][i]);
    }
    return dot;
}

// Returns the dot products of the values that one scale covers: half of each run, or all of it.
INLINE Floats dot_scaled(const Format* format, const Runs* runs, const InputStep* input, int half) {
    Words dot = dot_words(format, runs, input, 4 * half, format->two_scales ? 4 : 8);
    if (format->bias) {
        dot -= load_shared(&input->bias_shares[half]);
    }
    const Floats sum = (Floats)load_shared(&input->sums[half]);
    Floats centered = to_floats(dot);
    if (format->zero) {
        centered = fused_multiply_add(all_floats(-format->zero), sum, centered);
    }
    const Floats scaled = runs->scale[half] * centered;
    return format->has_offset ? fused_multiply_add(runs->offset[half], sum, scaled) : scaled;
}

// Returns each run's dot product, in units of the input's scale.
INLINE Floats dot_runs(const Format* format, const Runs* runs, const InputStep* input) {
    const Floats first = dot_scaled(format, runs, input, 0);
    return format->two_scales ? first + dot_scaled(format, runs, input, 1) : first;
}

// Does the same for a format of floats. A run has eight interleaved sums, joined by halves.
INLINE Floats dot_float_runs(const Format* format, Step step, const FloatInputStep* input) {
    Floats sums[STEP_RUNS];
    UNROLL for (int run = 0; run < STEP_RUNS; run++) {
        sums[run] = (Floats){0};
        UNROLL for (int i = 0; i < RUN_VALUES; i += 8) {
            const int first = run * RUN_VALUES + i;
            const Floats levels = (Floats)load_words(step_at(input->levels + first), 0);
            sums[run] = fused_multiply_add(format->load_floats(step, first), levels, sums[run]);
        }
    }
    Words fours[QUAD_LANES];
    UNROLL for (int run = 0; run < QUAD_LANES; run++) {
        const Floats front = SHUFFLE_ROWS(sums[run], sums[run + QUAD_LANES], 0x012389ab);
        const Floats back = SHUFFLE_ROWS(sums[run], sums[run + QUAD_LANES], 0x4567cdef);
        fours[run] = (Words)(front + back);
    }
    transpose_quads(fours);
    return ((Floats)fours[0] + (Floats)fours[2]) + ((Floats)fours[1] + (Floats)fours[3]);
}

// Adds the first `num_runs` runs of step `index` to each input's sums.
INLINE void accumulate_step(const Format* format, Step step, int index, int num_runs,
                            const void* const* inputs, int num_inputs, Floats* sums) {
    Runs runs;
    if (!format->load_floats) {
        runs = format->decode(step);
    }
    for (int i = 0; i < num_inputs; i++) {
        Floats dots;
        Floats scale;
        if (format->load_floats) {
            const FloatInputStep* input = (const FloatInputStep*)inputs[i] + index;
            dots = dot_float_runs(format, step, input);
            scale = (Floats)load_shared(&input->scale);
        } else {
            const InputStep* input = (const InputStep*)inputs[i] + index;
            dots = dot_runs(format, &runs, input);
            scale = (Floats)load_shared(&input->scale);
        }
        const Floats sum = fused_multiply_add(scale, dots, sums[i]);
        sums[i] = select_floats((Ints)RUN < num_runs, sum, sums[i]);
    }
}

// Joins the lanes' sums as `warp_sum` does. Each row's result is in its first lane.
INLINE Floats join_lanes(Floats sums[WARP_STEPS][MAX_GROUP_INPUTS], int input) {
    Floats sum = (sums[0][input] + sums[2][input]) + (sums[1][input] + sums[3][input]);
    sum += SHUFFLE_ROWS(sum, sum, 0x45670123);
    sum += SHUFFLE_QUADS(sum, sum, 0x2301);
    return sum + SHUFFLE_QUADS(sum, sum, 0x1032);
}

INLINE void prefetch(const uint8_t* bytes, size_t size) {
    UNROLL for (size_t offset = 0; offset < size; offset += CACHE_LINE_BYTES) {
        __builtin_prefetch(bytes + offset, 0, PREFETCH_LOCALITY);
    }
}

// Computes a product. `num_inputs` repeats its field, so that it can be a constant.
INLINE void multiply(const Format* format, const Product* product, int num_inputs) {
    const size_t row_size = bytes_of(format, product->columns);
    const size_t step_size = bytes_of(format, STEP_VALUES);
    const uint8_t* end = product->rows + product->num_rows * row_size;
    const int whole_steps = product->columns / STEP_VALUES;
    const int tail_runs =
        format->block_values == STEP_VALUES ? 0 : product->columns % STEP_VALUES / RUN_VALUES;
    const void* inputs[MAX_GROUP_INPUTS];
    for (int i = 0; i < num_inputs; i++) {
        inputs[i] = product->inputs[i];
    }

    // If a step has two rows, they come from the two halves of the matrix, so that each half is
    // read from end to end. The middle row of an odd number is in both.
    const int stream_rows = (product->num_rows + STEP_ROWS - 1) / STEP_ROWS;
    const int stream_gap = product->num_rows - stream_rows;
    const size_t stream_size = stream_rows * row_size;
    const size_t distance = PREFETCH_BYTES / STEP_ROWS;
    for (size_t offset = 0; offset < distance && offset < stream_size; offset += CACHE_LINE_BYTES) {
        UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
            prefetch(product->rows + stream * stream_gap * row_size + offset, CACHE_LINE_BYTES);
        }
    }

    for (int row = 0; row < stream_rows; row++) {
        Floats sums[WARP_STEPS][MAX_GROUP_INPUTS];
        for (int i = 0; i < num_inputs; i++) {
            UNROLL for (int turn = 0; turn < WARP_STEPS; turn++) {
                sums[turn][i] = (Floats){0};
            }
        }
        Step step;
        UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
            step.rows[stream] = product->rows + (row + stream * stream_gap) * row_size;
        }

        for (int index = 0; index < whole_steps; index++) {
            // What follows the rows is likely another thread's, so it is not prefetched.
            if ((size_t)(end - step.rows[STEP_ROWS - 1]) >= distance + step_size) {
                UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
                    prefetch(step.rows[stream] + distance, step_size);
                }
            }
            accumulate_step(format, step, index, STEP_RUNS, inputs, num_inputs,
                            sums[index % WARP_STEPS]);
            UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
                step.rows[stream] += step_size;
            }
        }

        if (tail_runs > 0) {
            // A short step's spare lanes decode the next row. After the last row, they need a copy.
            uint8_t padded[STEP_ROWS][MAX_STEP_BYTES];
            UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
                const size_t remaining = end - step.rows[stream];
                if (remaining < step_size) {
                    memset(padded[stream], 0, step_size);
                    memcpy(padded[stream], step.rows[stream], remaining);
                    step.rows[stream] = padded[stream];
                } else if (remaining >= distance + step_size) {
                    prefetch(step.rows[stream] + distance, step_size);
                }
            }
            accumulate_step(format, step, whole_steps, tail_runs, inputs, num_inputs,
                            sums[whole_steps % WARP_STEPS]);
        }

        for (int i = 0; i < num_inputs; i++) {
            const Floats dots = join_lanes(sums, i);
            float* out = product->dots + i * product->dots_stride + row;
            UNROLL for (int stream = 0; stream < STEP_ROWS; stream++) {
                out[stream * stream_gap] = dots[stream * STEP_RUNS];
            }
        }
    }
}
