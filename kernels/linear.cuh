// Up to three matrices that multiply the same input in one launch, and their results.
#pragma once
#include "common.cuh"

struct Matrix {
    const u8* data;
    const float* bias;   // or null
    const float* scale;  // one factor for the whole matrix, or null
    int rows;            // 0 if absent
    int first;           // where its results start among all three's; a multiple of 8

    __forceinline__ float finish(float sum, int row) const {
        return (scale ? *scale * sum : sum) + (bias ? bias[row] : 0.f);
    }
};

// Sums as matmul or cuBLAS left them: in slices along the input, without scales and bias.
struct Products {
    Matrix matrices[3];
    const float* sums;         // [splits][tokens][stride]; or finished values, if token_scale is null
    const float* token_scale;  // [tokens]
    int splits, tokens, stride, unused;

    // Results row .. row + 3 of one matrix. Those past its end are not meaningful.
    __forceinline__ void load(float* v, int token, int which, int row) const {
        const Matrix& m = matrices[which];
        const float* p = sums + (size_t)token * stride + m.first + row;
        load_four(v, p);
        if (!token_scale) return;
        _Pragma("unroll 4") for (int s = 1; s < splits; s++) {
            float more[4];
            load_four(more, p + (size_t)s * tokens * stride);
            UNROLL for (int i = 0; i < 4; i++) v[i] += more[i];
        }
        UNROLL for (int i = 0; i < 4; i++) v[i] = m.finish(v[i] * token_scale[token], min(row + i, m.rows - 1));
    }
};

// Calls f with the format of matrix `which`, with one copy of the code for each distinct format.
template <class A, class B, class C, class F>
__forceinline__ void with_format(int which, F f) {
    if constexpr (same<A, B> && same<A, C>) f(A{});
    else if constexpr (same<A, B>) which == 2 ? f(C{}) : f(A{});
    else if constexpr (same<A, C>) which == 1 ? f(B{}) : f(A{});
    else if constexpr (same<B, C>) which == 0 ? f(A{}) : f(B{});
    else which == 0 ? f(A{}) : which == 1 ? f(B{}) : f(C{});
}
