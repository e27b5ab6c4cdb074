// Describes up to three matrices that multiply the same input in one launch, and their results.
#pragma once
#include "common.cuh"

struct Matrix {
    const u8* data;      // [rows][COLUMNS], in blocks of its format
    const float* bias;   // [rows], or null
    const float* scale;  // one factor for the whole matrix, or null
    int rows;            // 0 if the matrix is absent
    int out_offset;      // where its results start among all three's; a multiple of 8
};

// A span of a matrix's rows.
struct RowRange {
    int begin;
    int end;

    __forceinline__ int size() const {
        return end - begin;
    }

    // Returns part `index` of `count` nearly equal ones.
    __forceinline__ RowRange part(int index, int count) const {
        return {begin + size() * index / count, begin + size() * (index + 1) / count};
    }
};

// Returns some rows of a matrix as a matrix of their own, whose results keep their places.
__forceinline__ Matrix rows_of(const Matrix& matrix, RowRange rows, int row_bytes) {
    Matrix part = matrix;
    part.data += (size_t)rows.begin * row_bytes;
    part.bias = matrix.bias ? matrix.bias + rows.begin : nullptr;
    part.rows = rows.size();
    part.out_offset += rows.begin;
    return part;
}

// Turns the dot product of one of the matrix's rows into that row's result.
__forceinline__ float scale_and_bias(const Matrix& matrix, float dot, int row) {
    const float scale = matrix.scale ? *matrix.scale : 1.f;
    const float bias = matrix.bias ? matrix.bias[row] : 0.f;
    return scaled_and_biased(dot, scale, bias);
}

// The accumulators as matmul or cuBLAS left them: in splits along the input (split-K), and without
// scales and bias. The kernel that needs the results applies those as it loads them.
struct GemmResults {
    Matrix matrices[3];
    const float* accumulators;  // [splits][tokens][stride]; final if token_scales is null
    const float* token_scales;  // [tokens], or null
    int splits;
    int tokens;
    int stride;
    int padding;
};

// Loads the final results of rows `row` to `row + 3` of matrix `which`, for one token. Those past
// the matrix's end are not meaningful.
__forceinline__ void load_results(float* values, const GemmResults& results, int token, int which,
                                  int row) {
    const Matrix& matrix = results.matrices[which];
    const float* source =
        results.accumulators + (size_t)token * results.stride + matrix.out_offset + row;
    load_float4(values, source);
    if (!results.token_scales) {
        return;
    }
    #pragma unroll 4
    for (int split = 1; split < results.splits; split++) {
        float partial[4];
        load_float4(partial, source + (size_t)split * results.tokens * results.stride);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] += partial[i];
        }
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        const float dot = values[i] * results.token_scales[token];
        values[i] = scale_and_bias(matrix, dot, min(row + i, matrix.rows - 1));
    }
}

// Calls `body` with the format of matrix `which`: A, B or C. Matrices of the same format share one
// copy of the code.
template <class A, class B, class C, class Body>
__forceinline__ void with_format(int which, Body body) {
    if constexpr (is_same<A, B> && is_same<A, C>) {
        body(A{});
    } else if constexpr (is_same<A, B>) {
        if (which == 2) {
            body(C{});
        } else {
            body(A{});
        }
    } else if constexpr (is_same<A, C>) {
        if (which == 1) {
            body(B{});
        } else {
            body(A{});
        }
    } else if constexpr (is_same<B, C>) {
        if (which == 0) {
            body(A{});
        } else {
            body(B{});
        }
    } else {
        if (which == 0) {
            body(A{});
        } else if (which == 1) {
            body(B{});
        } else {
            body(C{});
        }
    }
}
