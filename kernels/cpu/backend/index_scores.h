// The indexer's scores. ntx_gds/backend/cpu/sparse.py is their specification.
#pragma once
#include <stdint.h>

#include "cpu/backend/parallel.h"

// The size of a key is a multiple of the first of these, up to the second.
#define INDEX_DIM_MULTIPLE 16
#define MAX_INDEX_DIM 256

// ntx_gds/native/index_scores.py repeats these fields.
typedef struct {
    const float* q;              // [head, head_dim]
    const float* weights;        // [head]
    const uint8_t* const* keys;  // [key]: the address of its FP16 values
    float* scores;               // [key]
    int num_keys;
    int n_head;
    int head_dim;
} IndexScores;

// Computes one row's sum over heads of weight * relu(q . key) for each key, and blocks.
void index_scores(ThreadPool* pool, const IndexScores* args);
