// The CPU backend's two ways to compute out = x @ weights.T.
//
// x is [input, column], the weights are [row, column] of a ggml type, and out is [input, row].
// `columns` is a multiple of both 32 and the type's block. Both functions block, and return false
// if they cannot allocate their scratch. An input's results depend neither on the other inputs nor
// on the number of threads.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "cpu/backend/parallel.h"

// Quantises the inputs to 16 bits, and runs the matvec kernels. This suits a few inputs.
bool matmul_quantized(ThreadPool* pool, int type, const uint8_t* weights, int num_rows, int columns,
                      const float* x, int num_inputs, float* out);

// Dequantises the weights tile by tile, and multiplies in float32. This suits many inputs.
bool matmul_dequantized(ThreadPool* pool, int type, const uint8_t* weights, int num_rows,
                        int columns, const float* x, int num_inputs, float* out);
