// A query is one head of one row. An item is a few queries of one tile that share a KV head. It
// converts each page to float32 once, and then updates every query's online softmax with it.
// With picks, an item has only one row's queries, and makes pages of the keys that the row picked.
#include "cpu/backend/attention.h"

#include <float.h>
#include <math.h>

#include "cpu/backend/floats.h"

#define ITEM_QUERIES 32
#define LONE_ROW_ITEM_QUERIES 8  // Smaller items spread one row over more threads.
#define Q8_BLOCK 32
#define WORD_BITS 32

typedef struct {
    const Attention* args;
    int item_queries;
    int items_per_head;  // of the longest tile
} Launch;

typedef struct {
    const float* q;
    float* out;  // It holds the weighted sum of the values, until the end.
    int row;
    int first_key;  // of its window
    int end_key;    // It sees no key from this one on.
    float max_score;
    FloatVector sums;  // Its lanes add up to the softmax's denominator.
} Query;

// One KV head's part of a page. It has zeros for the keys that the tile does not see.
typedef struct {
    int first_key;
    _Alignas(FloatVector) float k[PAGE_SLOTS * MAX_HEAD_DIM];  // [slot, head_dim]
    _Alignas(FloatVector) float v[PAGE_SLOTS * MAX_HEAD_DIM];  // [slot, v_dim]
} Page;

// Converts `count` of a KV slot's values, from index `first` on.
static void unpack_values(const Attention* args, const uint8_t* slot, int first, int count,
                          float* out) {
    for (int i = 0; i < count; i += FLOAT_LANES) {
        const int index = first + i;
        if (!args->is_q8_0) {
            store_floats(out + i, load_halves(slot + index * sizeof(uint16_t)));
            continue;
        }
        const uint8_t* scales = slot + args->slot_values;
        const float scale = load_half(scales + index / Q8_BLOCK * sizeof(uint16_t));
        store_floats(out + i, load_int8s(slot + index) * scale);
    }
}

// Puts a cache entry's key and value in a slot of the page. A NULL entry gives zeros.
static void unpack_key(const Attention* args, const uint8_t* entry, int kv_head, int slot,
                       Page* page) {
    float* k = page->k + slot * args->head_dim;
    float* v = page->v + slot * args->v_dim;
    if (!entry) {
        memset(k, 0, args->head_dim * sizeof(float));
        memset(v, 0, args->v_dim * sizeof(float));
        return;
    }
    const int k_start = kv_head * args->head_dim;
    unpack_values(args, entry, k_start, args->head_dim, k);
    unpack_values(args, entry, args->v_start + k_start, args->v_dim, v);
}

// Fills in the page, of which only the keys from `first_seen` on may have been written.
static void unpack_page(const Attention* args, const RowTile* tile, int kv_head, int first_seen,
                        Page* page) {
    const int32_t* pages = args->page_table + (size_t)tile->sequence * args->table_pages;
    const uint8_t* bytes = args->cache + pages[page->first_key / PAGE_SLOTS] * args->page_stride;
    for (int i = 0; i < PAGE_SLOTS; i++) {
        const int key = page->first_key + i;
        const bool is_seen = key >= first_seen && key < tile->num_keys;
        unpack_key(args, is_seen ? bytes + i * args->slot_bytes : NULL, kv_head, i, page);
    }
}

// Tells whether a row would see a key if it had no window.
static bool sees_key(const Attention* args, int row, int key) {
    const int bit = key - args->visible[row];
    if (bit < 0) {
        return true;
    }
    const int word = bit / WORD_BITS;
    if (word >= args->mask_words) {
        return false;
    }
    return args->tree_mask[row * args->mask_words + word] >> (bit % WORD_BITS) & 1;
}

// Returns the key after the last one that a row sees.
static int end_of_keys(const Attention* args, int row) {
    for (int word = args->mask_words - 1; word >= 0; word--) {
        const uint32_t bits = args->tree_mask[row * args->mask_words + word];
        if (bits) {
            return args->visible[row] + (word + 1) * WORD_BITS - __builtin_clz(bits);
        }
    }
    return args->visible[row];
}

// Returns the first key in a row's window, which counts only the keys that the row sees.
static int window_start(const Attention* args, int row, int end_key) {
    if (args->window == 0) {
        return 0;
    }
    int key = end_key;
    int remaining = args->window;
    while (key > args->visible[row] && remaining > 0) {
        key--;
        remaining -= sees_key(args, row, key);
    }
    return max_int(key - remaining, 0);
}

// Sets the scores of the page's keys that the query does not see to minus infinity.
static void mask_scores(const Attention* args, const Query* query, int first_key,
                        float scores[PAGE_SLOTS]) {
    if (first_key >= query->first_key && first_key + PAGE_SLOTS <= args->visible[query->row]) {
        return;
    }
    for (int i = 0; i < PAGE_SLOTS; i++) {
        const int key = first_key + i;
        if (key < query->first_key || !sees_key(args, query->row, key)) {
            scores[i] = -INFINITY;
        }
    }
}

// Computes the scaled dot product of the query with each of the page's keys.
static void score_keys(const float* q, const float* k, int head_dim, float scale,
                       float scores[PAGE_SLOTS]) {
    for (int first = 0; first < PAGE_SLOTS; first += FLOAT_LANES) {
        FloatVector sums[FLOAT_LANES] = {0};
        for (int d = 0; d < head_dim; d += FLOAT_LANES) {
            const FloatVector q_part = load_floats(q + d);
            UNROLL for (int i = 0; i < FLOAT_LANES; i++) {
                const FloatVector k_part = load_floats(k + (first + i) * head_dim + d);
                sums[i] = multiply_add(q_part, k_part, sums[i]);
            }
        }
        store_floats(scores + first, sum_each(sums) * scale);
    }
}

// Computes out = shrink * out + probs @ v.
static void add_values(const float probs[PAGE_SLOTS], const float* v, int v_dim, float shrink,
                       float* restrict out) {
    for (int d = 0; d < v_dim; d += FLOAT_LANES) {
        FloatVector sum = load_floats(out + d) * shrink;
        UNROLL for (int i = 0; i < PAGE_SLOTS; i++) {
            sum = multiply_add(repeat_float(probs[i]), load_floats(v + i * v_dim + d), sum);
        }
        store_floats(out + d, sum);
    }
}

// Takes the page's scores, and with them its values, into the query's online softmax.
static void update_softmax(const Attention* args, const Page* page, const float scores[PAGE_SLOTS],
                           Query* query) {
    FloatVector maxima = repeat_float(query->max_score);
    for (int i = 0; i < PAGE_SLOTS; i += FLOAT_LANES) {
        maxima = max_floats(load_floats(scores + i), maxima);
    }
    const float max_score = max_lane(maxima);
    const float shrink = max_score > query->max_score ? expf(query->max_score - max_score) : 1.f;

    query->max_score = max_score;
    query->sums *= shrink;
    float probs[PAGE_SLOTS];
    for (int i = 0; i < PAGE_SLOTS; i += FLOAT_LANES) {
        const FloatVector part = exp_floats(load_floats(scores + i) - max_score);
        query->sums += part;
        store_floats(probs + i, part);
    }
    add_values(probs, page->v, args->v_dim, shrink, query->out);
}

static void attend_to_page(const Attention* args, const Page* page, Query* query) {
    if (page->first_key + PAGE_SLOTS <= query->first_key || page->first_key >= query->end_key) {
        return;
    }
    float scores[PAGE_SLOTS];
    score_keys(query->q, page->k, args->head_dim, args->scale, scores);
    mask_scores(args, query, page->first_key, scores);
    update_softmax(args, page, scores, query);
}

// Takes the queries through every page that one of them sees.
static void attend_to_pages(const Attention* args, const RowTile* tile, int kv_head, Query* queries,
                            int num_queries) {
    int first_seen = tile->num_keys;
    for (int i = 0; i < num_queries; i++) {
        first_seen = min_int(first_seen, queries[i].first_key);
    }

    Page page;
    page.first_key = first_seen / PAGE_SLOTS * PAGE_SLOTS;
    for (; page.first_key < tile->num_keys; page.first_key += PAGE_SLOTS) {
        unpack_page(args, tile, kv_head, first_seen, &page);
        for (int i = 0; i < num_queries; i++) {
            attend_to_page(args, &page, &queries[i]);
        }
    }
}

// Takes the queries, which are all of one row, through the keys that the row picked.
static void attend_to_picks(const Attention* args, int kv_head, Query* queries, int num_queries) {
    const uint8_t* const* picks = args->picks + (size_t)queries[0].row * args->max_picks;
    int num_picks = 0;
    while (num_picks < args->max_picks && picks[num_picks]) {
        num_picks++;
    }

    Page page;
    for (int first = 0; first < num_picks; first += PAGE_SLOTS) {
        const int count = min_int(PAGE_SLOTS, num_picks - first);
        for (int slot = 0; slot < PAGE_SLOTS; slot++) {
            unpack_key(args, slot < count ? picks[first + slot] : NULL, kv_head, slot, &page);
        }
        for (int i = 0; i < num_queries; i++) {
            float scores[PAGE_SLOTS];
            score_keys(queries[i].q, page.k, args->head_dim, args->scale, scores);
            for (int slot = count; slot < PAGE_SLOTS; slot++) {
                scores[slot] = -INFINITY;
            }
            update_softmax(args, &page, scores, &queries[i]);
        }
    }
}

// Starts the query with this index among those of a tile and a KV head.
static Query start_query(const Attention* args, const RowTile* tile, int kv_head, int index) {
    const int group_size = args->n_head / args->n_head_kv;
    const int row = tile->first_row + index / group_size;
    const int head = kv_head * group_size + index % group_size;
    const size_t position = (size_t)row * args->n_head + head;
    const int end_key = end_of_keys(args, row);
    Query query = {
        .q = args->q + position * args->head_dim,
        .out = args->out + position * args->v_dim,
        .row = row,
        .first_key = window_start(args, row, end_key),
        .end_key = end_key,
        .max_score = -FLT_MAX,  // Unlike minus infinity, this can be taken off a masked score.
    };
    if (args->sinks) {  // A sink is a key with no value.
        query.max_score = args->sinks[head];
        query.sums[0] = 1.f;
    }
    memset(query.out, 0, args->v_dim * sizeof(float));
    return query;
}

static void attend(const void* launch_args, int item) {
    const Launch* launch = launch_args;
    const Attention* args = launch->args;
    const int first_query = item % launch->items_per_head * launch->item_queries;
    const int kv_head = item / launch->items_per_head % args->n_head_kv;
    const RowTile* tile = &args->tiles[item / launch->items_per_head / args->n_head_kv];
    const int tile_queries = tile->num_rows * (args->n_head / args->n_head_kv);
    const int num_queries = min_int(launch->item_queries, tile_queries - first_query);
    if (num_queries <= 0) {
        return;
    }

    Query queries[ITEM_QUERIES];
    for (int i = 0; i < num_queries; i++) {
        queries[i] = start_query(args, tile, kv_head, first_query + i);
    }
    if (args->picks) {
        attend_to_picks(args, kv_head, queries, num_queries);
    } else {
        attend_to_pages(args, tile, kv_head, queries, num_queries);
    }

    for (int i = 0; i < num_queries; i++) {
        const float sum = sum_lanes(queries[i].sums);
        for (int d = 0; d < args->v_dim; d++) {
            queries[i].out[d] /= sum;
        }
    }
}

void paged_attention(ThreadPool* pool, const Attention* args) {
    int max_rows = 0;
    for (int i = 0; i < args->num_tiles; i++) {
        max_rows = max_int(max_rows, args->tiles[i].num_rows);
    }
    const int group_size = args->n_head / args->n_head_kv;
    int item_queries = args->picks && max_rows == 1 ? LONE_ROW_ITEM_QUERIES : ITEM_QUERIES;
    while (args->picks && group_size % item_queries != 0) {  // No item may span two rows.
        item_queries--;
    }
    const Launch launch = {args, item_queries, ceil_div(max_rows * group_size, item_queries)};
    parallel_for(pool, args->num_tiles * args->n_head_kv * launch.items_per_head, attend, &launch);
}
