// The arguments that the kernels of `delta_net` share, and what they say about each sequence's rows.
#pragma once
#include "delta.cuh"
#include "linear.cuh"
#include "tile.cuh"

constexpr int CHUNK = 32;  // rows
enum { QUERY, KEY };
enum { HIGH, LOW };

// One row of one key head, at length 1. A value is the sum of two halves, so tensor cores lose next to nothing.
struct __align__(16) Directions {
    u16 halves[2][2][KEY_SIZE];  // [QUERY or KEY][HIGH or LOW]
};

struct __align__(8) Rates {
    float strength, log_decay;
};

// How one row of one head depends on the rows of its chunk.
struct __align__(16) Links {
    u16 solve[2][CHUNK];  // from their errors against the chunk's first memory to its correction
    u16 read[2][CHUNK];   // from their corrections to its result
    float left;           // what remains of the first memory at this row
    float kept;           // what remains of its addition at the last row
};

struct Place {
    int slot, first_record;
};

struct Args {
    Products wide;    // qkv and gate
    Products narrow;  // strength and step
    const Tile* tiles;
    const Place* places;
    const int *positions, *visible;
    const u32* masks;
    State* states;
    Record* records;
    const float *x, *norm, *convolution, *step_bias, *rate, *head_norm;
    float* out;              // [row][VALUES]: first v, then what the memory gives, then the result
    Directions* directions;  // [row][KEY_HEADS]
    Rates* rates;            // [row][HEADS]
    Links* links;            // [row][HEADS]
    int rows, tile_count, sequences, mask_words, least_chunked;
    float eps;

    __forceinline__ bool in_tree(int row) const { return mask_words && positions[row] >= visible[row]; }

    // The last node before `node` in a row's lineage, or -1.
    __forceinline__ int node_before(int row, int node) const {
        for (int word = (node + 31) / 32 - 1; word >= 0; word--) {
            const u32 bits = masks[row * mask_words + word] & ALL_LANES >> max(32 * word + 32 - node, 0);
            if (bits) return 32 * word + 31 - __clz(bits);
        }
        return -1;
    }
};

// The first index in a range for which `reached` holds, as it does for all after it; or the end.
template <class F>
__forceinline__ int bisect(int begin, int end, F reached) {
    while (begin < end) {
        const int middle = (begin + end) / 2;
        if (reached(middle)) end = middle;
        else begin = middle + 1;
    }
    return begin;
}

// A sequence's rows, which may be none: a run from `first`, then consecutive nodes of its tree from `tree`.
struct Span {
    int first, tree, end, first_node;
    bool fresh;  // nothing comes before it, so its state counts as zeros
    bool chunked;
    State* state;
    Record* records;

    __forceinline__ Span(const Args& a, int sequence) {
        const auto start = [&](int wanted) {
            const int tile = bisect(0, a.tile_count, [&](int i) { return a.tiles[i].sequence >= wanted; });
            return tile < a.tile_count ? a.tiles[tile].first_row : a.rows;
        };
        first = sequence ? start(sequence) : 0;
        end = sequence + 1 < a.sequences ? start(sequence + 1) : a.rows;
        tree = a.mask_words ? bisect(first, end, [&](int row) { return a.in_tree(row); }) : end;
        first_node = tree < end ? a.node_before(tree, 32 * a.mask_words) : 0;
        fresh = first < end && a.visible[first] == (first < tree);
        chunked = tree - first >= a.least_chunked;
        state = a.states + a.places[sequence].slot, records = a.records + a.places[sequence].first_record;
    }

    static __forceinline__ Span of_row(const Args& a, int row) {
        if (a.sequences == 1) return Span(a, 0);
        return Span(a, a.tiles[bisect(0, a.tile_count, [&](int i) { return a.tiles[i].first_row > row; }) - 1].sequence);
    }

    __forceinline__ int node(int row) const { return first_node + row - tree; }
};

__forceinline__ void split_pair(float x, float y, u32& high, u32& low) {
    high = pack_halves(x, y);
    low = pack_halves(x - half_to_float(high), y - half_to_float(high >> 16));
}
