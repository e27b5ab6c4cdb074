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

// Stores four columns of a branch's input, and clears those of its output.
__forceinline__ void start_branch(const StreamRead& read, size_t row, int column,
                                  const float* values) {
    const float zeros[4] = {};
    store_float4(read.input + row * N_EMBD + column, values);
    store_float4(read.output + row * N_EMBD + column, zeros);
}

// Turns a result of the first projection into one of the values from which the gates are projected.
__forceinline__ float gate_input(float projected) {
    const float value = projected / STREAMS;
    return value * sigmoid(value);
}
