// Shares the rows of a matrix among the threads, each of which calls the matvec kernels.
#include <math.h>
#include <stdlib.h>

#include "cpu/backend/matmul.h"
#include "cpu/matvec.h"

#define INPUT_ALIGNMENT 64
// An item has about this many weights: enough for the hardware's prefetcher to get going.
#define ITEM_WEIGHTS (1 << 17)
// An item's rows are a multiple of this, so that threads seldom share a cache line of results.
#define ITEM_ROW_MULTIPLE 16

typedef struct {
    int type;
    const uint8_t* weights;
    int num_rows;
    int columns;
    const void* const* inputs;
    int num_inputs;
    float* out;
    int item_rows;
} Product;

static void multiply_rows(const void* args, int item) {
    const Product* product = args;
    const int first_row = item * product->item_rows;
    const int num_rows = min_int(product->item_rows, product->num_rows - first_row);
    const uint8_t* rows = product->weights + first_row * row_bytes(product->type, product->columns);
    dot_rows(product->type, rows, num_rows, product->columns, product->inputs, product->num_inputs,
             product->out + first_row, product->num_rows);
}

static bool all_finite(const float* values, int count) {
    int num_finite = 0;
    for (int i = 0; i < count; i++) {
        num_finite += fabsf(values[i]) < INFINITY;
    }
    return num_finite == count;
}

// Integers cannot hold a NaN, but it must reach the logits, where damaged weights are reported.
static void pass_on_nans(const Product* product, const float* x) {
    for (size_t input = 0; input < (size_t)product->num_inputs; input++) {
        if (all_finite(x + input * product->columns, product->columns)) {
            continue;
        }
        for (int row = 0; row < product->num_rows; row++) {
            product->out[input * product->num_rows + row] = NAN;
        }
    }
}

bool matmul_quantized(ThreadPool* pool, int type, const uint8_t* weights, int num_rows, int columns,
                      const float* x, int num_inputs, float* out) {
    if (num_inputs == 0) {
        return true;
    }
    const size_t stride = input_bytes(columns);
    uint8_t* scratch = aligned_alloc(INPUT_ALIGNMENT, num_inputs * stride);
    if (!scratch) {
        return false;
    }
    const void* inputs[num_inputs];
    for (size_t input = 0; input < (size_t)num_inputs; input++) {
        quantize_input(type, x + input * columns, columns, scratch + input * stride);
        inputs[input] = scratch + input * stride;
    }

    const Product product = {
        .type = type,
        .weights = weights,
        .num_rows = num_rows,
        .columns = columns,
        .inputs = inputs,
        .num_inputs = num_inputs,
        .out = out,
        .item_rows = ceil_div(ITEM_WEIGHTS / ITEM_ROW_MULTIPLE, columns) * ITEM_ROW_MULTIPLE,
    };
    parallel_for(pool, ceil_div(num_rows, product.item_rows), multiply_rows, &product);
    pass_on_nans(&product, x);
    free(scratch);
    return true;
}
