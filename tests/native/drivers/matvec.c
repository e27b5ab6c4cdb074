// Multiplies random rows of every weight type, in awkward shapes, for the sanitizers to watch.
//
// Each buffer has exactly the size that matvec.h asks for, so one byte too many is an overflow. Two
// threads do the same work at once, so any hidden state is a race. test_matvec.py checks the
// values.
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/matvec.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define TYPE_LIMIT 64  // ggml's numbers for its types are below this.
#define RUN_COLUMNS 32
#define LARGEST_BLOCK_COLUMNS 256
#define INPUT_ALIGNMENT 64
#define MAX_INPUTS 17
#define DOTS_GAP 3  // The floats between two inputs' dots, which must stay as they are.
#define UNWRITTEN -12345.f
#define NUM_THREADS 2

struct Shape {
    int num_rows;
    int min_columns;  // This is rounded up to whole blocks.
    int num_inputs;
};

// The last shape has enough inputs and bytes for its rows to be taken in several tiles, if they are
// of F32. The other columns are either side of 8, 16 and 32 runs, which fill a vector or the GPU's
// lanes.
static const struct Shape SHAPES[] = {
    {1, 32, 1},   {2, 64, 2},   {3, 96, MAX_INPUTS}, {7, 224, 1},   {1, 256, 16}, {5, 288, 3},
    {9, 480, 1},  {2, 544, 4},  {3, 768, 5},         {17, 992, 1},  {1, 1024, 8}, {4, 1056, 2},
    {3, 2080, 7}, {1, 4352, 1}, {33, 32, 2},         {11, 4352, 9},
};

// Inputs are ordinary, all zero, subnormal, or near the largest float.
static const float INPUT_SCALES[] = {1.f, 0.f, 1e-42f, 3e38f};

static void require(bool condition, const char* message, int type) {
    if (!condition) {
        fprintf(stderr, "type %d: %s\n", type, message);
        exit(EXIT_FAILURE);
    }
}

// Returns the fewest columns that a row of this type can have.
static int column_step(int type) {
    const size_t whole = row_bytes(type, LARGEST_BLOCK_COLUMNS);
    int step = RUN_COLUMNS;
    while (row_bytes(type, step) * (LARGEST_BLOCK_COLUMNS / step) != whole) {
        step *= 2;
    }
    return step;
}

// Any bytes are valid weights, though a scale among them may be infinite or not a number.
static uint8_t* random_rows(size_t size, unsigned* seed) {
    uint8_t* rows = malloc(size);
    for (size_t i = 0; i < size; i++) {
        rows[i] = (uint8_t)rand_r(seed);
    }
    return rows;
}

static void* random_input(int type, int columns, float scale, unsigned* seed) {
    float* x = malloc(columns * sizeof(float));
    for (int i = 0; i < columns; i++) {
        const float fraction = (float)rand_r(seed) / (float)RAND_MAX;
        x[i] = scale * (2.f * fraction - 1.f);
    }
    void* input = aligned_alloc(INPUT_ALIGNMENT, input_bytes(columns));
    quantize_input(type, x, columns, input);
    free(x);
    return input;
}

static void multiply(int type, struct Shape shape, unsigned* seed) {
    const int step = column_step(type);
    const int columns = (shape.min_columns + step - 1) / step * step;
    uint8_t* rows = random_rows(shape.num_rows * row_bytes(type, columns), seed);
    void** inputs = malloc(shape.num_inputs * sizeof(void*));
    for (int i = 0; i < shape.num_inputs; i++) {
        inputs[i] = random_input(type, columns, INPUT_SCALES[i % COUNT(INPUT_SCALES)], seed);
    }
    const int stride = shape.num_rows + DOTS_GAP;
    const int num_floats = shape.num_inputs * stride - DOTS_GAP;
    float* dots = malloc(num_floats * sizeof(float));
    for (int i = 0; i < num_floats; i++) {
        dots[i] = UNWRITTEN;
    }

    dot_rows(type, rows, shape.num_rows, columns, (const void* const*)inputs, shape.num_inputs,
             dots, stride);

    for (int i = 0; i < num_floats; i++) {
        if (i % stride < shape.num_rows) {
            require(dots[i] != UNWRITTEN, "a dot was not written", type);
        } else {
            require(dots[i] == UNWRITTEN, "a float between the dots was written", type);
        }
    }
    for (int i = 0; i < shape.num_inputs; i++) {
        free(inputs[i]);
    }
    free(inputs);
    free(dots);
    free(rows);
}

static void* multiply_every_type(void* unused) {
    (void)unused;
    unsigned seed = 1;
    int num_types = 0;
    for (int type = 0; type < TYPE_LIMIT; type++) {
        if (row_bytes(type, LARGEST_BLOCK_COLUMNS) == 0) {
            continue;
        }
        for (size_t i = 0; i < COUNT(SHAPES); i++) {
            multiply(type, SHAPES[i], &seed);
        }
        num_types++;
    }
    require(num_types > 0, "no type below this is known", TYPE_LIMIT);
    return NULL;
}

int main(void) {
    pthread_t threads[NUM_THREADS];
    for (int i = 0; i < NUM_THREADS; i++) {
        if (pthread_create(&threads[i], NULL, multiply_every_type, NULL) != 0) {
            fputs("cannot start a thread\n", stderr);
            return EXIT_FAILURE;
        }
    }
    for (int i = 0; i < NUM_THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    return EXIT_SUCCESS;
}
