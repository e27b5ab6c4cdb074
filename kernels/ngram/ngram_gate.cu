// Gates an n-gram embedding's value, and adds it to one stream of one token. The stream's key is
// then replaced with the convolution's input. A block takes a stream, and keeps it in registers.
//
// Grid: (row, stream). Parameters: N_EMBD, STREAMS.
#include "common.cuh"

struct Args {
    float* x;                 // [rows][STREAMS][N_EMBD]
    float* keys;              // [rows][STREAMS][N_EMBD]
    const float* values;      // [rows][N_EMBD]
    const float* key_norm;    // [STREAMS][N_EMBD]
    const float* query_norm;  // [STREAMS][N_EMBD]
    const float* conv_norm;   // [STREAMS][N_EMBD]
    float eps;
    float min_score;
};

constexpr int STEPS = ceil_div(N_EMBD, 4 * THREADS);

enum { KEY_SQUARES, QUERY_SQUARES, VALUE_SQUARES, DOT, NUM_SUMS };

extern "C" __global__ void __launch_bounds__(THREADS)
    ngram_gate(const __grid_constant__ Args args) {
    __shared__ float scratch[NUM_SUMS][WARP_SIZE];
    const size_t start = ((size_t)blockIdx.x * STREAMS + blockIdx.y) * N_EMBD;
    const int first_weight = blockIdx.y * N_EMBD;
    await_previous_kernel();
    allow_next_kernel();

    float stream[STEPS][4];
    float value[STEPS][4];
    float sums[NUM_SUMS] = {};
    #pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const int column = 4 * (step * THREADS + threadIdx.x);
        if (column < N_EMBD) {
            float key[4];
            float key_norm[4];
            float query_norm[4];
            load_float4(stream[step], args.x + start + column);
            load_float4(value[step], args.values + (size_t)blockIdx.x * N_EMBD + column);
            load_float4(key, args.keys + start + column);
            load_float4(key_norm, args.key_norm + first_weight + column);
            load_float4(query_norm, args.query_norm + first_weight + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[KEY_SQUARES] += key[i] * key[i];
                sums[QUERY_SQUARES] += stream[step][i] * stream[step][i];
                sums[VALUE_SQUARES] += value[step][i] * value[step][i];
                sums[DOT] += key[i] * key_norm[i] * stream[step][i] * query_norm[i];
            }
        }
    }
    #pragma unroll
    for (int sum = 0; sum < NUM_SUMS; sum++) {
        sums[sum] = block_sum(sums[sum], scratch[sum]);
    }

    const float key_inv_rms = rsqrtf(sums[KEY_SQUARES] / N_EMBD + args.eps);
    const float query_inv_rms = rsqrtf(sums[QUERY_SQUARES] / N_EMBD + args.eps);
    const float score = sums[DOT] * key_inv_rms * query_inv_rms * rsqrtf(N_EMBD);
    const float sign = (score > 0.f) - (score < 0.f);
    const float gate = 1.f / (1.f + expf(-sign * sqrtf(fmaxf(fabsf(score), args.min_score))));
    const float gated_inv_rms = rsqrtf(gate * gate * sums[VALUE_SQUARES] / N_EMBD + args.eps);

    #pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const int column = 4 * (step * THREADS + threadIdx.x);
        if (column < N_EMBD) {
            float conv_input[4];
            load_float4(conv_input, args.conv_norm + first_weight + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const float gated = gate * value[step][i];
                stream[step][i] += gated;
                conv_input[i] *= gated * gated_inv_rms;
            }
            store_float4(args.x + start + column, stream[step]);
            store_float4(args.keys + start + column, conv_input);
        }
    }
}
