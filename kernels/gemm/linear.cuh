// Up to three matrices that multiply the same input in one launch, and their results.
#pragma once
#include "common.cuh"

struct Matrix {
    const u8* data;      // [rows][COLUMNS], in blocks of its format
    const float* bias;   // [rows], or null
    const float* scale;  // one factor for the whole matrix, or null
    int rows;            // 0 if the matrix is absent
    int out_offset;      // where its results start among all three's; a multiple of 8
};

__forceinline__ float scale_and_bias(const Matrix& m, float sum, int row) {
    return (m.scale ? *m.scale * sum : sum) + (m.bias ? m.bias[row] : 0.f);
}

// Sums as matmul or cuBLAS left them: in slices along the input, without scales and bias.
struct GemmResults {
    Matrix matrices[3];
    const float* accumulators;  // [splits][tokens][stride]; final if token_scales is null
    const float* token_scales;  // [tokens], or null
    int splits;
    int tokens;
    int stride;
    int padding;
};

// Results row .. row + 3 of one matrix. Those past its end are not meaningful.
__forceinline__ void load_results(float* v, const GemmResults& r, int token, int which, int row) {
    const Matrix& m = r.matrices[which];
    const float* p = r.accumulators + (size_t)token * r.stride + m.out_offset + row;
    load_float4(v, p);
    if (!r.token_scales) return;
    _Pragma("unroll 4") for (int s = 1; s < r.splits; s++) {
        float more[4];
        load_float4(more, p + (size_t)s * r.tokens * r.stride);
        UNROLL for (int i = 0; i < 4; i++) v[i] += more[i];
    }
    UNROLL for (int i = 0; i < 4; i++) v[i] = scale_and_bias(m, v[i] * r.token_scales[token], min(row + i, m.rows - 1));
}

// Calls f with the format of matrix `which`, with one copy of the code for each distinct format.
template <class A, class B, class C, class F>
__forceinline__ void with_format(int which, F f) {
    if constexpr (is_same<A, B> && is_same<A, C>) f(A{});
    else if constexpr (is_same<A, B>) which == 2 ? f(C{}) : f(A{});
    else if constexpr (is_same<A, C>) which == 1 ? f(B{}) : f(A{});
    else if constexpr (is_same<B, C>) which == 0 ? f(A{}) : f(B{});
    else which == 0 ? f(A{}) : which == 1 ? f(B{}) : f(C{});
}
