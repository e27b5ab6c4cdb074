// The arguments that the kernels of `delta_net` share, and what they say about each sequence's rows.
#pragma once
#include "delta_net/delta.cuh"
#include "gemm/linear.cuh"
#include "attention/tile.cuh"

constexpr int CHUNK = 32;  // rows
enum { QUERY, KEY };
enum { HIGH, LOW };

// One row of one key head, at length 1. A value is the sum of two halves, so tensor cores lose next to nothing.
struct __align__(16) NormedQK {
    u16 halves[2][2][KEY_DIM];  // [QUERY or KEY][HIGH or LOW]
};

struct __align__(8) Gates {
    float strength, log_decay;
};

// How one row of one head depends on the rows of its chunk.
struct __align__(16) ChunkCoefficients {
    u16 solve[2][CHUNK];  // from their errors against the chunk's first memory to its correction
    u16 read[2][CHUNK];   // from their corrections to its result
    float left;           // what remains of the first memory at this row
    float kept;           // what remains of its addition at the last row
};

struct SequenceSlots {
    int state_slot;    // an index into `states`
    int first_record;  // an index into `records`
};

struct Args {
    GemmResults qkv_gate;                 // of the two wide matrices
    GemmResults beta_alpha;               // of the two narrow matrices
    const Tile* tiles;                    // [num_tiles]
    const SequenceSlots* sequence_slots;  // [num_sequences]
    const int* positions;                 // [rows]
    const int* visible;                   // [rows]
    const u32* tree_mask;                 // [rows][mask_words]
    RecurrentState* states;
    NodeRecord* records;
    const float* x;                       // [rows][n_embd]: the residual stream
    const float* norm_weight;             // [n_embd]
    const float* conv_weight;             // [CHANNELS][CONV_KERNEL]
    const float* dt_bias;                 // [VALUE_HEADS]
    const float* ssm_a;                   // [VALUE_HEADS]: the negative rate of decay
    const float* head_norm_weight;        // [VALUE_DIM]
    float* out;                           // [rows][VALUES]: v, then the state's output, then the result
    NormedQK* normed_qk;                  // [rows][KEY_HEADS]
    Gates* gates;                         // [rows][VALUE_HEADS]
    ChunkCoefficients* coefficients;      // [rows][VALUE_HEADS]
    int rows;
    int num_tiles;
    int num_sequences;
    int mask_words;
    int min_chunked_rows;                 // the shortest run that takes the chunked form
    float eps;
};

__forceinline__ bool is_tree_node(const Args& a, int row) { return a.mask_words && a.positions[row] >= a.visible[row]; }

// The last node before `node` in a row's lineage, or -1.
__forceinline__ int node_before(const Args& a, int row, int node) {
    for (int word = (node + 31) / 32 - 1; word >= 0; word--) {
        const u32 bits = a.tree_mask[row * a.mask_words + word] & FULL_MASK >> max(32 * word + 32 - node, 0);
        if (bits) return 32 * word + 31 - __clz(bits);
    }
    return -1;
}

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
    RecurrentState* state;
    NodeRecord* records;

    __forceinline__ Span(const Args& a, int sequence) {
        const auto start = [&](int wanted) {
            const int tile = bisect(0, a.num_tiles, [&](int i) { return a.tiles[i].sequence >= wanted; });
            return tile < a.num_tiles ? a.tiles[tile].first_row : a.rows;
        };
        first = sequence ? start(sequence) : 0;
        end = sequence + 1 < a.num_sequences ? start(sequence + 1) : a.rows;
        tree = a.mask_words ? bisect(first, end, [&](int row) { return is_tree_node(a, row); }) : end;
        first_node = tree < end ? node_before(a, tree, 32 * a.mask_words) : 0;
        fresh = first < end && a.visible[first] == (first < tree);
        chunked = tree - first >= a.min_chunked_rows;
        state = a.states + a.sequence_slots[sequence].state_slot, records = a.records + a.sequence_slots[sequence].first_record;
    }

    static __forceinline__ Span of_row(const Args& a, int row) {
        if (a.num_sequences == 1) return Span(a, 0);
        return Span(a, a.tiles[bisect(0, a.num_tiles, [&](int i) { return a.tiles[i].first_row > row; }) - 1].sequence);
    }

    __forceinline__ int node(int row) const { return first_node + row - tree; }
};

__forceinline__ void split_pair(float x, float y, u32& high, u32& low) {
    high = pack_f16x2(x, y);
    low = pack_f16x2(x - f16_to_f32(high), y - f16_to_f32(high >> 16));
}
