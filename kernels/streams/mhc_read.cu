// Finishes the logits of mHC, and sums the streams with the read weights. A block takes a row.
//
// The projection saw the streams without their norm, so its results are normed here.
//
// Parameters: N_EMBD.
#include "streams/streams.cuh"

struct Args {
    GemmResults results;  // of the projection
    StreamRead read;
    const float* x;
    const float* scale;  // of the read logits, the write logits and the mix's
    const float* base;   // [logit]
    float norm_eps;
    float eps;
};

constexpr int ROUNDS = ceil_div(N_EMBD / 4, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) mhc_read(const __grid_constant__ Args args) {
    __shared__ float scratch[WARP_SIZE];
    __shared__ float read_weights[STREAMS];
    const size_t row = blockIdx.x;
    const int first_logit = 4 * threadIdx.x;
    const bool has_logits = first_logit < args.results.matrices[0].rows;
    await_previous_kernel();
    allow_next_kernel();

    float logits[4];
    if (has_logits) {
        load_results(logits, args.results, row, 0, first_logit);
    }
    float streams[ROUNDS][STREAMS][4];
    float sum_squares = 0.f;
    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int column = 4 * (round * THREADS + threadIdx.x);
        #pragma unroll
        for (int stream = 0; stream < STREAMS && column < N_EMBD; stream++) {
            float* values = streams[round][stream];
            load_float4(values, args.x + row * ROW_VALUES + stream * N_EMBD + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                sum_squares += values[i] * values[i];
            }
        }
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / ROW_VALUES + args.norm_eps);

    if (has_logits) {
        const float scale = args.scale[min(first_logit / STREAMS, 2)];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            logits[i] = logits[i] * inv_rms * scale + args.base[first_logit + i];
            if (first_logit == 0) {
                read_weights[i] = sigmoid(logits[i]) + args.eps;
            }
        }
        store_float4(args.read.mixing + row * MIXING_FLOATS + first_logit, logits);
    }
    __syncthreads();

    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int column = 4 * (round * THREADS + threadIdx.x);
        if (column >= N_EMBD) {
            break;
        }
        float mixed[4] = {};
        #pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                mixed[i] += read_weights[stream] * streams[round][stream][i];
            }
        }
        start_branch(args.read, row, column, mixed);
    }
}
