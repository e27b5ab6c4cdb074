// Runs the CPU backend's threads, matmuls and attention, for the sanitizers. Every buffer has its
// exact size, and threads must give the same bits as the caller alone.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu/backend/attention.h"
#include "cpu/backend/matmul.h"
#include "cpu/backend/rowwise.h"
#include "cpu/matvec.h"

#define NUM_THREADS 5
#define MAX_TYPE 64
#define MAX_ITEMS 9
#define NUM_LOOPS 2000
#define LOOPS_BETWEEN_NAPS 100
#define NAP_US 1000  // This is long enough for a waiting thread to fall asleep.
// Bytes within this mask make finite numbers in every type.
#define FINITE_BYTE_MASK 0x3B

typedef bool Matmul(ThreadPool*, int, const uint8_t*, int, int, const float*, int, float*);

static void check(bool condition, const char* what) {
    if (!condition) {
        fprintf(stderr, "Failed: %s\n", what);
        exit(1);
    }
}

static uint8_t* random_bytes(size_t count) {
    uint8_t* bytes = malloc(count);
    for (size_t i = 0; i < count; i++) {
        bytes[i] = rand() & FINITE_BYTE_MASK;
    }
    return bytes;
}

static float* random_floats(size_t count) {
    float* values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        values[i] = rand() / (float)RAND_MAX - 0.5f;
    }
    return values;
}

typedef struct {
    int* counts;
    bool naps;
} Loop;

static void count_item(const void* args, int item) {
    const Loop* loop = args;
    if (loop->naps) {
        usleep(NAP_US * (item % 3));
    }
    loop->counts[item]++;
}

static void check_each_item_runs_once(ThreadPool* pool) {
    for (int i = 0; i < NUM_LOOPS; i++) {
        int counts[MAX_ITEMS] = {0};
        const Loop loop = {counts, i % LOOPS_BETWEEN_NAPS == 0};
        const int num_items = rand() % (MAX_ITEMS + 1);
        if (loop.naps) {
            usleep(NAP_US);
        }
        parallel_for(pool, num_items, count_item, &loop);
        for (int item = 0; item < MAX_ITEMS; item++) {
            check(counts[item] == (item < num_items), "each item runs once");
        }
    }
}

static void check_matmul(ThreadPool* pool, Matmul* matmul, int type, int num_rows, int num_inputs) {
    const int columns = 1024;
    const size_t num_results = num_inputs * num_rows;
    uint8_t* weights = random_bytes(num_rows * row_bytes(type, columns));
    float* x = random_floats(num_inputs * columns);
    float* alone = random_floats(num_results);
    float* threaded = random_floats(num_results);
    check(matmul(NULL, type, weights, num_rows, columns, x, num_inputs, alone), "a matmul runs");
    check(matmul(pool, type, weights, num_rows, columns, x, num_inputs, threaded), "a matmul runs");
    check(!memcmp(alone, threaded, num_results * sizeof(float)), "threads change no product");
    free(weights);
    free(x);
    free(alone);
    free(threaded);
}

// The batch has a decoding sequence, and a tree of a root with two children.
static void check_attention(ThreadPool* pool, bool is_q8_0, int window) {
    enum { ROWS = 4, HEADS = 24, KV_HEADS = 2, HEAD_DIM = 48, PAGES = 4 };

    const RowTile tiles[] = {{0, 1, 0, 32, 32}, {1, 3, 1, 18, 15}};
    const int32_t visible[ROWS] = {32, 15, 15, 15};
    const uint32_t tree_mask[ROWS] = {0, 1, 3, 5};
    const int32_t page_table[PAGES] = {2, 3, 1, 0};
    const int slot_values = 2 * KV_HEADS * HEAD_DIM;
    const int slot_bytes = is_q8_0 ? slot_values + slot_values / 16 : 2 * slot_values;
    const size_t num_values = ROWS * HEADS * HEAD_DIM;
    uint8_t* cache = random_bytes(PAGES * PAGE_SLOTS * slot_bytes);
    float* q = random_floats(num_values);
    float* sinks = random_floats(HEADS);
    float* alone = random_floats(num_values);
    float* threaded = random_floats(num_values);

    Attention args = {
        .q = q,
        .out = alone,
        .sinks = window ? sinks : NULL,
        .cache = cache,
        .tiles = tiles,
        .visible = visible,
        .tree_mask = tree_mask,
        .page_table = page_table,
        .page_stride = PAGE_SLOTS * slot_bytes,
        .num_tiles = 2,
        .mask_words = 1,
        .table_pages = 2,
        .n_head = HEADS,
        .n_head_kv = KV_HEADS,
        .head_dim = HEAD_DIM,
        .v_dim = HEAD_DIM,
        .v_start = KV_HEADS * HEAD_DIM,
        .slot_values = slot_values,
        .slot_bytes = slot_bytes,
        .window = window,
        .scale = 0.1f,
        .is_q8_0 = is_q8_0,
    };
    paged_attention(NULL, &args);
    args.out = threaded;
    paged_attention(pool, &args);
    check(!memcmp(alone, threaded, num_values * sizeof(float)), "threads change no attention");
    free(cache);
    free(q);
    free(sinks);
    free(alone);
    free(threaded);
}

// The rows are no whole number of vectors, so an access past their end would show.
static void run_rowwise_steps(void) {
    enum { ROWS = 3, COLUMNS = 38 };

    float* x = random_floats(ROWS * COLUMNS);
    float* weight = random_floats(COLUMNS);
    float* out = random_floats(ROWS * COLUMNS);
    rms_norm_rows(x, weight, ROWS, COLUMNS, 1e-5f, out);
    rope_rows(out, x, ROWS, 1, COLUMNS, COLUMNS / 2, true);
    rope_rows(out, x, ROWS, 1, COLUMNS, COLUMNS / 2, false);
    swiglu_values(x, x, ROWS * COLUMNS, out);
    geglu_values(x, x, ROWS * COLUMNS, out);
    free(x);
    free(weight);
    free(out);
}

int main(void) {
    thread_pool_close(thread_pool_open(NUM_THREADS));  // Its workers may not even have started.
    ThreadPool* pool = thread_pool_open(NUM_THREADS);
    check(pool, "the pool opens");

    check_each_item_runs_once(pool);
    for (int type = 0; type < MAX_TYPE; type++) {
        if (row_bytes(type, 256) > 0) {
            check_matmul(pool, matmul_quantized, type, 131, 2);
            check_matmul(pool, matmul_dequantized, type, 49, 33);
        }
    }
    check_attention(pool, false, 0);
    check_attention(pool, true, 5);
    run_rowwise_steps();
    thread_pool_close(pool);
    return 0;
}
