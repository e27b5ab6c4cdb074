// A float32 GEMM on tiles of weights, which each thread dequantises into its own cache.
//
// The inputs are first transposed into panels of [column, input], so that a vector holds one column
// of several inputs. The inner loop multiplies such vectors by single weights. So the weights need
// no transposing, and each result is a sum in the order of the columns.
#include <stdlib.h>

#include "cpu/backend/dequantize.h"
#include "cpu/backend/floats.h"
#include "cpu/backend/matmul.h"
#include "cpu/matvec.h"

// The sums of a panel's inputs and a strip's rows fill most of the vector registers.
#define PANEL_VECTORS 2
#define PANEL_INPUTS (PANEL_VECTORS * FLOAT_LANES)
#if defined(__AVX512F__) || defined(__aarch64__)
#define STRIP_ROWS 12
#else
#define STRIP_ROWS 6
#endif

// A tile fits in the L2 cache. Its columns are a multiple of every type's block.
#define TILE_ROWS 48
#define TILE_COLUMNS 768
// The padding keeps a strip's rows in different sets of the L1 cache.
#define TILE_STRIDE (TILE_COLUMNS + 16)

typedef struct {
    int type;
    const uint8_t* weights;
    int num_rows;
    int columns;
    const float* x;
    int num_inputs;
    float* out;
    float* panels;  // [panel, column, PANEL_INPUTS]
} Product;

typedef struct {
    int first_row;
    int num_rows;
    int first_column;
    int columns;
    _Alignas(FloatVector) float weights[TILE_ROWS][TILE_STRIDE];
} Tile;

// Transposes one panel's inputs. A last panel that is not full repeats the last input.
static void pack_panel(const void* args, int panel) {
    const Product* product = args;
    const size_t columns = product->columns;
    const float* inputs[PANEL_INPUTS];
    for (int i = 0; i < PANEL_INPUTS; i++) {
        const int input = min_int(panel * PANEL_INPUTS + i, product->num_inputs - 1);
        inputs[i] = product->x + input * columns;
    }
    float* packed = product->panels + panel * columns * PANEL_INPUTS;
    for (size_t column = 0; column < columns; column++) {
        for (int i = 0; i < PANEL_INPUTS; i++) {
            packed[column * PANEL_INPUTS + i] = inputs[i][column];
        }
    }
}

// Fills in the tile's weights, and pads its last strip with zeros.
static void dequantize_tile(const Product* product, Tile* tile) {
    const size_t stride = row_bytes(product->type, product->columns);
    const uint8_t* source = product->weights + tile->first_row * stride;
    source += row_bytes(product->type, tile->first_column);
    dequantize_rows(product->type, source, stride, tile->num_rows, tile->columns,
                    (float*)tile->weights, TILE_STRIDE);
    for (int row = tile->num_rows; row % STRIP_ROWS != 0; row++) {
        memset(tile->weights[row], 0, tile->columns * sizeof(float));
    }
}

static void multiply_strip(const float strip[][TILE_STRIDE], const float* panel, int columns,
                           float dots[][PANEL_INPUTS]) {
    FloatVector sums[STRIP_ROWS][PANEL_VECTORS] = {0};
    for (int column = 0; column < columns; column++) {
        const float* inputs = panel + column * PANEL_INPUTS;
        UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
            const FloatVector weight = repeat_float(strip[row][column]);
            UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
                const FloatVector x = load_floats(inputs + i * FLOAT_LANES);
                sums[row][i] = multiply_add(weight, x, sums[row][i]);
            }
        }
    }
    UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
        UNROLL for (int i = 0; i < PANEL_VECTORS; i++) {
            store_floats(dots[row] + i * FLOAT_LANES, sums[row][i]);
        }
    }
}

// Adds the products of a tile and a panel to the results. A row's first tile overwrites them.
static void multiply_panel(const Product* product, const Tile* tile, int panel) {
    const size_t first_column = (size_t)panel * product->columns + tile->first_column;
    const float* inputs = product->panels + first_column * PANEL_INPUTS;
    float dots[TILE_ROWS][PANEL_INPUTS];
    for (int row = 0; row < tile->num_rows; row += STRIP_ROWS) {
        multiply_strip(tile->weights + row, inputs, tile->columns, dots + row);
    }

    const size_t first_input = panel * PANEL_INPUTS;
    const int num_inputs = min_int(PANEL_INPUTS, product->num_inputs - first_input);
    for (int i = 0; i < num_inputs; i++) {
        float* out = product->out + (first_input + i) * product->num_rows + tile->first_row;
        if (tile->first_column == 0) {
            memset(out, 0, tile->num_rows * sizeof(float));
        }
        for (int row = 0; row < tile->num_rows; row++) {
            out[row] += dots[row][i];
        }
    }
}

static void multiply_rows(const void* args, int item) {
    const Product* product = args;
    const int num_panels = ceil_div(product->num_inputs, PANEL_INPUTS);
    Tile tile;
    tile.first_row = item * TILE_ROWS;
    tile.num_rows = min_int(TILE_ROWS, product->num_rows - tile.first_row);
    for (int column = 0; column < product->columns; column += TILE_COLUMNS) {
        tile.first_column = column;
        tile.columns = min_int(TILE_COLUMNS, product->columns - column);
        dequantize_tile(product, &tile);
        for (int panel = 0; panel < num_panels; panel++) {
            multiply_panel(product, &tile, panel);
        }
    }
}

bool matmul_dequantized(ThreadPool* pool, int type, const uint8_t* weights, int num_rows,
                        int columns, const float* x, int num_inputs, float* out) {
    if (num_inputs == 0) {
        return true;
    }
    const int num_panels = ceil_div(num_inputs, PANEL_INPUTS);
    const size_t panel_bytes = (size_t)columns * PANEL_INPUTS * sizeof(float);
    const Product product = {
        .type = type,
        .weights = weights,
        .num_rows = num_rows,
        .columns = columns,
        .x = x,
        .num_inputs = num_inputs,
        .out = out,
        .panels = aligned_alloc(sizeof(FloatVector), num_panels * panel_bytes),
    };
    if (!product.panels) {
        return false;
    }
    parallel_for(pool, num_panels, pack_panel, &product);
    parallel_for(pool, ceil_div(num_rows, TILE_ROWS), multiply_rows, &product);
    free(product.panels);
    return true;
}
