// Multiplies rows of weights by quantised inputs, with the same bits as gemm/matvec.cuh.
//
// The library is built once for each instruction set. These functions keep no state, so any thread
// may call them. `type` is ggml's number for a weight type, and `columns` is a multiple of both 32
// and the type's block.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Returns the size of a row of weights, or 0 if the type is not known.
size_t row_bytes(int type, int columns);

// Returns the size of a quantised input, which suits any type. It is a multiple of 64.
size_t input_bytes(int columns);

// Quantises x into `input`, which is 64-byte aligned. Its layout suits weights of this type only.
void quantize_input(int type, const float* x, int columns, void* input);

// Computes dots[i * dots_stride + row] for input i and each of the rows, which lie end to end. It
// reads each row from memory once, however many inputs there are, and no byte outside the rows.
void dot_rows(int type, const uint8_t* rows, int num_rows, int columns, const void* const* inputs,
              int num_inputs, float* dots, size_t dots_stride);
