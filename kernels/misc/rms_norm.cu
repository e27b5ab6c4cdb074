// Applies an RMS norm on its own. A block takes a token. A thread writes only the values that it
// read, so `out` may be `x`.
//
// Parameters: COLUMNS.
#include "common.cuh"

struct Args {
    const float* x;       // [tokens][COLUMNS]
    const float* weight;  // [weight_rows][COLUMNS]: the tokens take them in turn
    float* out;           // [tokens][out_pitch]
    int out_pitch;
    int weight_rows;
    float eps;
};

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const __grid_constant__ Args args) {
    __shared__ float scratch[WARP_SIZE];
    const float* x = args.x + (size_t)blockIdx.x * COLUMNS;
    const float* weight = args.weight + blockIdx.x % args.weight_rows * COLUMNS;
    await_previous_kernel();
    allow_next_kernel();

    float sum_squares = 0.f;
    for (int column = 4 * threadIdx.x; column < COLUMNS; column += 4 * THREADS) {
        float values[4];
        load_float4(values, x + column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
        }
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / COLUMNS + args.eps);

    for (int column = 4 * threadIdx.x; column < COLUMNS; column += 4 * THREADS) {
        float values[4];
        float weights[4];
        load_float4(values, x + column);
        load_float4(weights, weight + column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] *= inv_rms * weights[i];
        }
        store_float4(args.out + (size_t)blockIdx.x * args.out_pitch + column, values);
    }
}
