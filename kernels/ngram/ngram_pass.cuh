// The arguments of ngram_conv and ngram_save, which run in that order on a grid of (row, part of
// the channels). A sequence's rows are its committed ones, and then consecutive nodes of its tree.
#pragma once
#include "attention/tree_mask.cuh"
#include "ngram/ngram_history.cuh"

struct StateSlots {
    int state_slot;    // an index into `states`
    int first_record;  // an index into `records`
};

struct Args {
    const Input* inputs;      // [rows]
    const void* weight;       // [CHANNELS][CONV_KERNEL]
    float* x;                 // [rows][CHANNELS]
    History* states;          // [slots]
    Input* records;           // [nodes]
    const StateSlots* slots;  // [sequences]
    const int* sequences;     // [rows]
    const int* positions;     // [rows]
    const int* visible;       // [rows]
    const u32* tree_mask;     // [rows][mask_words]
    int mask_words;
};

__forceinline__ bool is_tree_node(const Args& args, int row) {
    return args.positions[row] >= args.visible[row];
}

// Returns the first row of the chunk that belongs to the same sequence as `row`.
__forceinline__ int first_row_of_sequence(const Args& args, int row) {
    const int sequence = args.sequences[row];
    int first = 0;
    int last = args.sequences[0] == sequence ? 0 : row;
    while (first < last) {
        const int middle = (first + last) / 2;
        if (args.sequences[middle] == sequence) {
            last = middle;
        } else {
            first = middle + 1;
        }
    }
    return first;
}

// Returns the node at a depth on the path from the root to a row's own node.
__forceinline__ int ancestor_at(const Args& args, int row, int depth) {
    return node_at_depth(args.tree_mask + row * args.mask_words, depth);
}

__forceinline__ int own_node(const Args& args, int row) {
    return ancestor_at(args, row, args.positions[row] - args.visible[row]);
}
