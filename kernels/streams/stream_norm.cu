// Prepares gated streams for the tensor cores: it norms each, and converts it to FP16. A block
// takes a stream (x) of a row (y).
//
// Normed values cannot overflow, so unlike to_f16 it needs no scale.
//
// Parameters: N_EMBD.
#include "streams/streams.cuh"

struct Args {
    const float* x;
    const float* norm_weight;  // [STREAMS][N_EMBD]
    uint2* out;                // FP16 [row][STREAMS][N_EMBD]
    float* token_scales;       // [row]; all become 1
    float* inv_rms;            // [row][STREAMS]
    float eps;
    int padding;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_norm(const __grid_constant__ Args args) {
    __shared__ float scratch[WARP_SIZE];
    const size_t index = (size_t)blockIdx.y * STREAMS + blockIdx.x;
    const float* x = args.x + index * N_EMBD;
    await_previous_kernel();
    allow_next_kernel();

    float sum_squares = 0.f;
    for (int column = 4 * threadIdx.x; column < N_EMBD; column += 4 * THREADS) {
        float values[4];
        load_float4(values, x + column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
        }
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / N_EMBD + args.eps);
    if (threadIdx.x == 0) {
        args.inv_rms[index] = inv_rms;
    }
    if (threadIdx.x == 0 && blockIdx.x == 0) {
        args.token_scales[blockIdx.y] = 1.f;
    }

    for (int column = 4 * threadIdx.x; column < N_EMBD; column += 4 * THREADS) {
        float values[4];
        float weights[4];
        load_float4(values, x + column);
        load_float4(weights, args.norm_weight + blockIdx.x * N_EMBD + column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] *= inv_rms * weights[i];
        }
        args.out[(index * N_EMBD + column) / 4] =
            make_uint2(pack_f16x2(values[0], values[1]), pack_f16x2(values[2], values[3]));
    }
}
