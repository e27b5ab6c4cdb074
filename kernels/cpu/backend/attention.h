// Attention over a paged KV cache. `Rows` in ntx_gds/backend/ops/core.py describes the metadata,
// and ntx_gds/backend/cpu/kv_cache.py the cache's bytes.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "cpu/backend/parallel.h"

#define PAGE_SLOTS 16
// The sizes of a key and of a value are multiples of the first of these, up to the second.
#define HEAD_DIM_MULTIPLE 16
#define MAX_HEAD_DIM 640

typedef struct {
    int32_t first_row;
    int32_t num_rows;
    int32_t sequence;
    int32_t num_keys;
    int32_t common_keys;
} RowTile;

// ntx_gds/native/attention.py repeats these fields.
typedef struct {
    const float* q;             // [row, head, head_dim]
    float* out;                 // [row, head, v_dim]
    const float* sinks;         // [head], or NULL
    const uint8_t* cache;       // [page, page_stride]
    const RowTile* tiles;       // [tile]
    const int32_t* visible;     // [row]
    const uint32_t* tree_mask;  // [row, mask_words]
    const int32_t* page_table;  // [sequence, table_pages]
    // [row, max_picks]: the addresses of the entries that each row picked, and then NULLs. If the
    // pointer itself is NULL, a row attends to all that it sees of the cache.
    const uint8_t* const* picks;
    size_t page_stride;
    int num_tiles;
    int mask_words;
    int table_pages;
    int max_picks;
    int n_head;
    int n_head_kv;
    int head_dim;
    int v_dim;
    int v_start;  // the index in a KV slot of the first head's value
    int slot_values;
    int slot_bytes;
    int window;  // 0 for none
    float scale;
    bool is_q8_0;
} Attention;

// Computes softmax(scale * q @ k.T) @ v over the keys that each row sees, and blocks. A row's
// result does not depend on the number of threads.
void paged_attention(ThreadPool* pool, const Attention* args);
