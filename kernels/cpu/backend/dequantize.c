#include "cpu/backend/dequantize.h"

#include "cpu/formats.h"

#define MAX_STEP_BYTES (STEP_VALUES * sizeof(float))

typedef uint8_t HalfBytes __attribute__((vector_size(HALF_VALUES)));
typedef int32_t HalfInts __attribute__((vector_size(HALF_VALUES * sizeof(int32_t))));
typedef float HalfFloats __attribute__((vector_size(HALF_VALUES * sizeof(float))));

// Rearranges one half of each run. Quad g of halves[j] gets that of lane 4 * g + j, in order.
INLINE void gather_halves(const Format* format, Words halves[QUAD_LANES]) {
    transpose_quads(halves);
    if (!format->order) {
        return;
    }
    uint8_t places[HALF_VALUES];
    UNROLL for (int place = 0; place < HALF_VALUES; place++) {
        places[format->order[place]] = place;
    }
    UNROLL for (int j = 0; j < QUAD_LANES; j++) {
        halves[j] = shuffle_bytes(halves[j], load_quads(step_at(places), 0, 0));
    }
}

INLINE void store_quantized_step(const Format* format, Step step, int num_runs,
                                 float* out[STEP_ROWS]) {
    Runs runs = format->decode(step);
    UNROLL for (int half = 0; half < 2; half++) {
        HalfBytes halves[QUAD_LANES][LANES / QUAD_LANES];
        gather_halves(format, runs.q + QUAD_LANES * half);
        memcpy(halves, runs.q + QUAD_LANES * half, sizeof halves);

        const int scale_index = format->two_scales ? half : 0;
        for (int row = 0; row < STEP_ROWS; row++) {
            for (int run = 0; run < num_runs; run++) {
                const int lane = row * STEP_RUNS + run;
                const HalfBytes bytes = halves[lane % QUAD_LANES][lane / QUAD_LANES];
                HalfInts levels = __builtin_convertvector(bytes, HalfInts);
                levels -= format->bias + format->zero;
                HalfFloats values = __builtin_convertvector(levels, HalfFloats);
                values *= runs.scale[scale_index][lane];
                if (format->has_offset) {
                    values += runs.offset[scale_index][lane];
                }
                memcpy(out[row] + run * RUN_VALUES + half * HALF_VALUES, &values, sizeof values);
            }
        }
    }
}

INLINE void store_float_step(const Format* format, Step step, int num_runs, float* out[STEP_ROWS]) {
    for (int first = 0; first < num_runs * RUN_VALUES; first += STEP_RUNS) {
        const Floats values = format->load_floats(step, first);
        UNROLL for (int row = 0; row < STEP_ROWS; row++) {
            memcpy(out[row] + first, (const float*)&values + row * STEP_RUNS, sizeof(RowWords));
        }
    }
}

// Converts the same columns of STEP_ROWS rows, which start at `step`.
INLINE void dequantize_steps(const Format* format, Step step, int columns, float* out[STEP_ROWS]) {
    const int step_bytes = STEP_VALUES / format->block_values * format->block_bytes;
    for (int remaining = columns; remaining > 0; remaining -= STEP_VALUES) {
        const int num_values = remaining < STEP_VALUES ? remaining : STEP_VALUES;
        const int num_bytes = num_values / format->block_values * format->block_bytes;
        // A decoder reads a whole step, so a short one needs a copy.
        uint8_t padded[STEP_ROWS][MAX_STEP_BYTES];
        for (int row = 0; row < STEP_ROWS && num_bytes < step_bytes; row++) {
            memset(padded[row], 0, step_bytes);
            memcpy(padded[row], step.rows[row], num_bytes);
            step.rows[row] = padded[row];
        }
        if (format->load_floats) {
            store_float_step(format, step, num_values / RUN_VALUES, out);
        } else {
            store_quantized_step(format, step, num_values / RUN_VALUES, out);
        }
        for (int row = 0; row < STEP_ROWS; row++) {
            step.rows[row] += num_bytes;
            out[row] += num_values;
        }
    }
}

void dequantize_rows(int type, const uint8_t* rows, size_t row_stride, int num_rows, int columns,
                     float* out, size_t out_stride) {
    for (int first = 0; first < num_rows; first += STEP_ROWS) {
        Step step;
        float* outs[STEP_ROWS];
        for (int i = 0; i < STEP_ROWS; i++) {
            const int row = first + i < num_rows ? first + i : first;  // An odd row is done twice.
            step.rows[i] = rows + row * row_stride;
            outs[i] = out + row * out_stride;
        }
#define DEQUANTIZE_IF_IT_IS(FORMAT)                     \
    if (type == FORMAT.type) {                          \
        dequantize_steps(&FORMAT, step, columns, outs); \
    }
        EACH_FORMAT(DEQUANTIZE_IF_IT_IS)
    }
}
