// What the kernels of a residual with several streams share. A row of x is [STREAMS][N_EMBD].
//
// Parameters: N_EMBD.
#pragma once
#include "gemm/linear.cuh"

constexpr int STREAMS = 4;
constexpr int ROW_VALUES = STREAMS * N_EMBD;
constexpr int MIXING_FLOATS = (2 + STREAMS) * STREAMS;

// The results of a read, which are `StreamRead` in Python.
struct StreamRead {
    float* input;   // [row][N_EMBD]
    float* output;  // [row][N_EMBD]
    float* mixing;  // [row][MIXING_FLOATS]
};

// With gated streams, these are the matrices that project the normed streams.
enum { MATRIX_DOWN, MATRIX_INJECT };

__forceinline__ float logistic(float value) {
    return 1.f / (1.f + expf(-value));
}

// Stores four columns of a branch's input, and clears those of its output.
__forceinline__ void start_branch(const StreamRead& read, size_t row, int column,
                                  const float* values) {
    const float zeros[4] = {};
    store_float4(read.input + row * N_EMBD + column, values);
    store_float4(read.output + row * N_EMBD + column, zeros);
}

// Loads four of the low-rank values from which the gates are projected.
__forceinline__ void load_gate_inputs(float* values, const GemmResults& results, int row,
                                      int column) {
    load_results(values, results, row, MATRIX_DOWN, column);
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] /= STREAMS;
        values[i] *= logistic(values[i]);
    }
}

// Keeps the logits of a gated write, if the read has projected any.
__forceinline__ void store_write_logits(const StreamRead& read, const GemmResults& results,
                                        int row) {
    if (results.matrices[MATRIX_INJECT].rows == 0) {
        return;
    }
    float logits[STREAMS];
    load_results(logits, results, row, MATRIX_INJECT, 0);
    #pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        logits[stream] /= STREAMS;
    }
    store_float4(read.mixing + (size_t)row * MIXING_FLOATS, logits);
}
