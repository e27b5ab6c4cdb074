// An RMS norm on its own. A block takes a token. A thread writes only the values that it read, so `out` may be `x`.
//
// Parameters: COLUMNS.
#include "common.cuh"

struct Args {
    const float* x;       // [tokens][COLUMNS]
    const float* weight;  // [COLUMNS]
    float* out;           // [tokens][out_pitch]
    int out_pitch;
    float eps;
};

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const __grid_constant__ Args a) {
    __shared__ float scratch[32];
    const float* x = a.x + (size_t)blockIdx.x * COLUMNS;
    await_previous_kernel();
    allow_next_kernel();
    float v[4], w[4], squares = 0.f;
    for (int at = 4 * threadIdx.x; at < COLUMNS; at += 4 * THREADS) {
        load_float4(v, x + at);
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i];
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / COLUMNS + a.eps);
    for (int at = 4 * threadIdx.x; at < COLUMNS; at += 4 * THREADS) {
        load_float4(v, x + at), load_float4(w, a.weight + at);
        UNROLL for (int i = 0; i < 4; i++) v[i] *= factor * w[i];
        store_float4(a.out + (size_t)blockIdx.x * a.out_pitch + at, v);
    }
}
