// A row's tree mask has a bit for each node on the path from the root to its own node.
#pragma once
#include "common.cuh"

// Returns the node at a depth of that path, which is the index of that set bit. It must exist.
__forceinline__ int node_at_depth(const u32* tree_mask, int depth) {
    int word = 0;
    while (__popc(tree_mask[word]) <= depth) {
        depth -= __popc(tree_mask[word]);
        word++;
    }
    u32 bits = tree_mask[word];
    for (; depth > 0; depth--) {
        bits &= bits - 1;  // This clears the lowest set bit.
    }
    return 32 * word + __ffs(bits) - 1;
}
