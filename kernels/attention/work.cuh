// How attention divides its work among blocks.
//
// A query is one head of one row. The queries of a tile that share a KV head are taken in parts of
// BLOCK_QUERIES. A block takes one such part (x) of one tile (y), and one split of its keys, which
// it goes through in steps of STEP_KEYS. If GATHERED, each row has its own list of keys, and so it
// is a tile by itself.
//
// Parameters: HEADS, KV_HEADS, HEAD_DIM, BLOCK_QUERIES, STEP_KEYS, GATHERED, and WINDOW, which is 0
// for no sliding window.
#pragma once
#include "attention/kv.cuh"
#include "attention/tile.cuh"

struct Work {
    const Tile* tiles;
    const int* sequences;  // [row]
    const int* visible;    // [row]: how many leading keys the row sees
    const float* gates;    // a factor for each value of `out`, only if GATED
    float* out;            // [row][HEADS][HEAD_DIM]
    float* partials;       // [tile][block of the tile][max_splits][query][PARTIAL]
    int mask_words;        // in each row's tree mask
    int max_picks;         // in each row's list, only if GATHERED
    int tile_blocks;       // KV_HEADS times the number of parts
    int max_splits;
};

constexpr int GROUP = HEADS / KV_HEADS;
// A query's partial result is its accumulators, row_max, row_sum and padding.
constexpr int PARTIAL = HEAD_DIM + 4;
// Up to this many steps are quicker in one block than split and merged.
constexpr int MAX_UNSPLIT_STEPS = 4;

// What the blocks at one x and y have to do. It reads only the batch's metadata, so it can be made
// before the previous kernel has ended.
struct Task {
    Tile tile;  // If GATHERED, its `keys` is the most picks that the row can have.
    int kv_head;
    int first_query;  // among those of the tile and the KV head
    int queries;      // A short tile leaves none for its last parts.
    int first_key;    // Steps count from here. No row's window reaches further back.
    int steps;
    int split_steps;
    int splits;

    __forceinline__ Task(const Work& work) {
        // Late tiles see the most keys, so they go first.
        const int index = gridDim.y - 1 - blockIdx.y;
        if (GATHERED) {
            const int keys = min(work.visible[index] + 32 * work.mask_words, work.max_picks);
            tile = {index, 1, work.sequences[index], keys, 0};
        } else {
            tile = work.tiles[index];
        }
        kv_head = blockIdx.x % KV_HEADS;
        first_query = blockIdx.x / KV_HEADS * BLOCK_QUERIES;
        queries = min(tile.rows * GROUP - first_query, BLOCK_QUERIES);
        first_key = WINDOW ? max(tile.unmasked_keys - WINDOW, 0) : 0;
        steps = ceil_div(tile.keys - first_key, STEP_KEYS);
        split_steps = steps <= MAX_UNSPLIT_STEPS ? steps : ceil_div(steps, work.max_splits);
        splits = ceil_div(steps, split_steps);
    }

    __forceinline__ int row_of(int query) const {
        return tile.first_row + (first_query + query) / GROUP;
    }

    __forceinline__ int head_of(int query) const {
        return kv_head * GROUP + (first_query + query) % GROUP;
    }

    // Returns where a query starts in `q`, `out` and `gates`.
    __forceinline__ size_t offset_of(int query) const {
        return ((size_t)row_of(query) * HEADS + head_of(query)) * HEAD_DIM;
    }
};

// Returns the index of this block's task among all of the launch's.
__forceinline__ int task_index(const Work& work) {
    return blockIdx.y * work.tile_blocks + blockIdx.x;
}

// Returns the partial result of one of the task's queries over one split of its keys.
__forceinline__ float* partial_of(const Work& work, int split, int query) {
    const int block = task_index(work) * work.max_splits + split;
    return work.partials + (block * BLOCK_QUERIES + query) * PARTIAL;
}
