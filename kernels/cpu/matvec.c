// Builds dot.h's loops for each format, and finds a type's format at run time.
#include "cpu/matvec.h"

#include "cpu/dot.h"
#include "cpu/formats.h"
#include "cpu/integers.h"

// With several groups of inputs, the rows are taken in tiles of this size, which stay in L2.
#define TILE_BYTES (128 * 1024)

typedef struct {
    const Format* format;
    void (*multiply_one)(const Product* product);
    void (*multiply_group)(const Product* product);
} Kernel;

#define DEFINE_LOOPS(FORMAT)                                      \
    static void multiply_one_##FORMAT(const Product* product) {   \
        multiply(&FORMAT, product, 1);                            \
    }                                                             \
    static void multiply_group_##FORMAT(const Product* product) { \
        multiply(&FORMAT, product, product->num_inputs);          \
    }
EACH_FORMAT(DEFINE_LOOPS)

#define LIST_KERNEL(FORMAT) {&FORMAT, multiply_one_##FORMAT, multiply_group_##FORMAT},
static const Kernel KERNELS[] = {EACH_FORMAT(LIST_KERNEL)};

// Returns NULL if the type is not known.
static const Kernel* find_kernel(int type) {
    for (size_t i = 0; i < sizeof(KERNELS) / sizeof(*KERNELS); i++) {
        if (KERNELS[i].format->type == type) {
            return &KERNELS[i];
        }
    }
    return NULL;
}

size_t row_bytes(int type, int columns) {
    const Kernel* kernel = find_kernel(type);
    return kernel ? bytes_of(kernel->format, columns) : 0;
}

size_t input_bytes(int columns) {
    _Static_assert(sizeof(FloatInputStep) >= sizeof(InputStep), "An input must suit any type.");
    const size_t steps = ((size_t)columns + STEP_VALUES - 1) / STEP_VALUES;
    const size_t size = steps * sizeof(FloatInputStep);
    return (size + CACHE_LINE_BYTES - 1) / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
}

void quantize_input(int type, const float* x, int columns, void* input) {
    quantize_steps(find_kernel(type)->format, x, columns, input);
}

void dot_rows(int type, const uint8_t* rows, int num_rows, int columns, const void* const* inputs,
              int num_inputs, float* dots, size_t dots_stride) {
    const Kernel* kernel = find_kernel(type);
    const size_t row_size = bytes_of(kernel->format, columns);
    int tile_rows = num_rows;
    if (num_inputs > MAX_GROUP_INPUTS) {
        tile_rows = (TILE_BYTES / row_size / STEP_ROWS + 1) * STEP_ROWS;
    }

    for (int row = 0; row < num_rows; row += tile_rows) {
        for (int input = 0; input < num_inputs; input += MAX_GROUP_INPUTS) {
            const Product product = {
                .rows = rows + row * row_size,
                .num_rows = min_int(tile_rows, num_rows - row),
                .columns = columns,
                .inputs = inputs + input,
                .num_inputs = min_int(MAX_GROUP_INPUTS, num_inputs - input),
                .dots = dots + input * dots_stride + row,
                .dots_stride = dots_stride,
            };
            if (product.num_inputs == 1) {
                kernel->multiply_one(&product);
            } else {
                kernel->multiply_group(&product);
            }
        }
    }
}
