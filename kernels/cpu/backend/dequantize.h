// Converts weights of any type to float32, with the matvec's decoders.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Converts the first `columns` values of each row, which is a multiple of both 32 and the type's
// block. The rows are `row_stride` bytes apart, and those of `out` are `out_stride` floats apart.
void dequantize_rows(int type, const uint8_t* rows, size_t row_stride, int num_rows, int columns,
                     float* out, size_t out_stride);
