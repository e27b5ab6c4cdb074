// The arguments that the kernels of a DeltaNet layer share, and what they say about each sequence's
// rows.
//
// The kernels run in this order: delta_inputs; delta_solve and delta_carry for long runs, in the
// chunked form; delta_recur for short runs and for trees; and delta_epilogue. A run is a sequence's
// rows that are not nodes of a draft tree. KDA starts with kda_gates, and has no chunked form.
#pragma once
#include "attention/tile.cuh"
#include "delta_net/delta.cuh"
#include "gemm/linear.cuh"

constexpr int CHUNK = 32;  // rows

enum { QUERY, KEY };

// Some floats are stored as the sum of two FP16 parts, so that tensor cores lose next to nothing.
enum { HIGH, LOW };

// The order of the matrices in `Args::wide`. With FUSED_QKVZ the first holds both. KDA has q, k and
// v instead.
enum { MATRIX_QKV, MATRIX_GATE };

// The order of those in `Args::narrow`. With BY_KEY_HEAD the first holds both.
enum { MATRIX_BETA, MATRIX_ALPHA };

// KDA's narrow matrices. The first two are also the order of `Args::low_rank_up`.
enum { MATRIX_F, MATRIX_G, MATRIX_KDA_BETA };

// The L2-normalised q and k of one row and key head.
struct __align__(16) NormedQK {
    u16 parts[2][2][KEY_DIM];  // FP16 [QUERY or KEY][HIGH or LOW][dim]
};

// The gates of one row and value head.
struct __align__(8) Gates {
    float beta;
    float log_decay;  // KDA has `Args::log_decays` instead.
};

// How one row of one value head depends on the rows of its chunk. A row's error is its v less what
// the state at the chunk's start, once decayed, predicts for its k.
struct __align__(16) ChunkCoefficients {
    u16 delta_from_errors[2][CHUNK];   // FP16 [HIGH or LOW][row of the chunk]
    u16 output_from_deltas[2][CHUNK];  // FP16 [HIGH or LOW][row of the chunk]
    float decay_from_start;            // what remains of the chunk's first state at this row
    float decay_to_end;                // what remains of this row's update at the chunk's last row
};

struct SequenceSlots {
    int state_slot;    // an index into `states`
    int first_record;  // an index into `records`
};

struct Args {
    GemmResults wide;                     // of the matrices of q, k, v and the gate
    GemmResults narrow;                   // of the other matrices that read the input
    Matrix low_rank_up[2];                // KDA's f_b and g_b
    const Tile* tiles;                    // [num_tiles]
    const SequenceSlots* sequence_slots;  // [num_sequences]
    const int* positions;                 // [rows]
    const int* visible;                   // [rows]
    const u32* tree_mask;                 // [rows][mask_words]
    RecurrentState* states;
    NodeRecord* records;
    const float* x;                   // [rows][n_embd]: the residual stream
    const float* norm_weight;         // [n_embd], or null if x is used as it is
    const float* conv_weights[3];     // [channel][CONV_KERNEL]: one, or KDA's of q, k and v
    const float* dt_bias;             // [VALUE_HEADS][HEAD_DECAYS]
    const float* ssm_a;               // [VALUE_HEADS]: the negative rate of decay
    const float* head_norm_weight;    // [VALUE_DIM]
    float* out;                       // [rows][VALUES]: v, then the state's output, then the result
    NormedQK* normed_qk;              // [rows][KEY_HEADS]
    Gates* gates;                     // [rows][VALUE_HEADS]
    ChunkCoefficients* coefficients;  // [rows][VALUE_HEADS]
    float* log_decays;                // [rows][VALUE_HEADS][KEY_DIM], only in KDA
    float* gate_logits;               // [rows][VALUES], only in KDA
    int rows;
    int num_tiles;
    int num_sequences;
    int mask_words;
    int min_chunked_rows;  // the shortest run that takes the chunked form
    float eps;
    float qk_eps;         // of the L2 norms
    float min_log_decay;  // KDA's bound, or 0 if it has none
};

__forceinline__ float softplus_of(float x) {
    return fmaxf(x, 0.f) + log1pf(expf(-fabsf(x)));
}

// Returns one result of a matrix, for one token.
__forceinline__ float load_result(const GemmResults& results, int token, int which, int row) {
    float values[4];
    load_results(values, results, token, which, row / 4 * 4);
    const float even = row % 4 < 2 ? values[0] : values[2];
    const float odd = row % 4 < 2 ? values[1] : values[3];
    return row % 2 == 0 ? even : odd;
}

// With FUSED_QKVZ, each key head's rows are its q, its k, its value heads' v, and their gates.
constexpr int GROUP_VALUES = GROUP_HEADS * VALUE_DIM;
constexpr int QKVZ_GROUP_ROWS = 2 * KEY_DIM + 2 * GROUP_VALUES;

// Returns the row of that matrix for a column of v. The gate's comes GROUP_VALUES later.
__forceinline__ int qkvz_value_row(int column) {
    return column / GROUP_VALUES * QKVZ_GROUP_ROWS + 2 * KEY_DIM + column % GROUP_VALUES;
}

// Returns the row of that matrix for a channel of the convolution.
__forceinline__ int qkvz_row(int channel) {
    if (channel >= FIRST_VALUE_CHANNEL) {
        return qkvz_value_row(channel - FIRST_VALUE_CHANNEL);
    }
    const int which = channel / (KEY_HEADS * KEY_DIM);
    const int key_head = channel / KEY_DIM % KEY_HEADS;
    return key_head * QKVZ_GROUP_ROWS + which * KEY_DIM + channel % KEY_DIM;
}

// Loads four channels of a row's input to the convolution.
__forceinline__ void load_conv_input(float* to, const Args& args, int row, int channel) {
    if (CHANNEL_DECAY) {
        load_results(to, args.wide, row, channel / VALUES, channel % VALUES);
    } else {
        load_results(to, args.wide, row, MATRIX_QKV, FUSED_QKVZ ? qkvz_row(channel) : channel);
    }
}

// Loads four of a row's output gates, before their activation.
__forceinline__ void load_gate_logits(float* to, const Args& args, int row, int column) {
    if (CHANNEL_DECAY) {
        load_float4(to, args.gate_logits + (size_t)row * VALUES + column);
    } else if (FUSED_QKVZ) {
        load_results(to, args.wide, row, MATRIX_QKV, qkvz_value_row(column) + GROUP_VALUES);
    } else {
        load_results(to, args.wide, row, MATRIX_GATE, column);
    }
}

__forceinline__ const float* conv_weights_of(const Args& args, int channel) {
    if (CHANNEL_DECAY) {
        return args.conv_weights[channel / VALUES] + channel % VALUES * CONV_KERNEL;
    }
    return args.conv_weights[0] + channel * CONV_KERNEL;
}

// Says where `Args::narrow` has a head's beta (MATRIX_BETA) or alpha (MATRIX_ALPHA).
struct NarrowRow {
    int matrix;
    int row;

    __forceinline__ NarrowRow(int which, int head) : matrix(which), row(head) {
        if (BY_KEY_HEAD) {
            matrix = MATRIX_BETA;
            row = (2 * key_head_of(head) + which) * GROUP_HEADS + head % GROUP_HEADS;
        }
    }
};

__forceinline__ bool is_tree_node(const Args& args, int row) {
    return args.mask_words != 0 && args.positions[row] >= args.visible[row];
}

// Returns the last node before `node` in a row's tree mask, or -1. For the row's own node or one of
// its ancestors, that is the parent.
__forceinline__ int node_before(const Args& args, int row, int node) {
    for (int word = (node + 31) / 32 - 1; word >= 0; word--) {
        const u32 mask = args.tree_mask[row * args.mask_words + word];
        const u32 before_node = ~0u >> max(32 * word + 32 - node, 0);
        const u32 bits = mask & before_node;
        if (bits != 0) {
            return 32 * word + 31 - __clz(bits);
        }
    }
    return -1;
}

// Returns the first index of a range for which `reached` holds, or `end`. It must also hold for all
// later ones.
template <class Predicate>
__forceinline__ int bisect(int begin, int end, Predicate reached) {
    while (begin < end) {
        const int middle = (begin + end) / 2;
        if (reached(middle)) {
            end = middle;
        } else {
            begin = middle + 1;
        }
    }
    return begin;
}

// A sequence's rows, which may be none. Its run is `begin` to `tree_begin`, and from there to `end`
// come consecutive nodes of its tree.
struct Span {
    int begin;
    int tree_begin;
    int end;
    int first_node;  // that of row `tree_begin`
    bool fresh;      // whether nothing comes before it, so that its state counts as zeros
    bool chunked;    // whether its run takes the chunked form
    RecurrentState* state;
    NodeRecord* records;  // [node]

    __forceinline__ Span(const Args& args, int sequence) {
        // A sequence that has no rows starts where the next one does.
        const auto first_row_of = [&](int wanted) {
            const auto reached = [&](int i) {
                return args.tiles[i].sequence >= wanted;
            };
            const int tile = bisect(0, args.num_tiles, reached);
            return tile < args.num_tiles ? args.tiles[tile].first_row : args.rows;
        };
        begin = sequence != 0 ? first_row_of(sequence) : 0;
        end = sequence + 1 < args.num_sequences ? first_row_of(sequence + 1) : args.rows;
        const auto in_tree = [&](int row) {
            return is_tree_node(args, row);
        };
        tree_begin = args.mask_words != 0 ? bisect(begin, end, in_tree) : end;
        first_node = tree_begin < end ? node_before(args, tree_begin, 32 * args.mask_words) : 0;
        // A row of a run counts itself among its visible keys, but a node does not.
        fresh = begin < end && args.visible[begin] == (begin < tree_begin ? 1 : 0);
        chunked = tree_begin - begin >= args.min_chunked_rows;
        state = args.states + args.sequence_slots[sequence].state_slot;
        records = args.records + args.sequence_slots[sequence].first_record;
    }

    static __forceinline__ Span of_row(const Args& args, int row) {
        if (args.num_sequences == 1) {
            return Span(args, 0);
        }
        const auto is_later = [&](int i) {
            return args.tiles[i].first_row > row;
        };
        return Span(args, args.tiles[bisect(0, args.num_tiles, is_later) - 1].sequence);
    }

    __forceinline__ int node_of(int row) const {
        return first_node + row - tree_begin;
    }
};

// Splits two floats into a pair of HIGH parts and a pair of LOW parts.
__forceinline__ void split_pair(float x, float y, u32& high, u32& low) {
    high = pack_f16x2(x, y);
    low = pack_f16x2(x - f16_to_f32(high), y - f16_to_f32(high >> 16));
}
