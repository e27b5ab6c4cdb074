// Averages the streams. A thread takes four columns (x) of a row (y).
//
// If GATED, each value is first normed and gated, and the branch's output is cleared.
//
// Parameters: N_EMBD, GATED.
#include "streams/streams.cuh"

struct Args {
    GemmResults gate_logits;  // only if GATED, like the norm's two fields
    StreamRead read;
    const float* x;
    const float* norm_weight;  // [STREAMS][N_EMBD]
    const float* inv_rms;      // [row][STREAMS]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_mean(const __grid_constant__ Args args) {
    const size_t row = blockIdx.y;
    const int column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    await_previous_kernel();
    allow_next_kernel();
    if (column >= N_EMBD) {
        return;
    }

    float mean[4] = {};
    #pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        const int index = stream * N_EMBD + column;
        float values[4];
        load_float4(values, args.x + row * ROW_VALUES + index);
        if (GATED) {
            const float inv_rms = args.inv_rms[row * STREAMS + stream];
            float norm_weights[4];
            float logits[4];
            load_float4(norm_weights, args.norm_weight + index);
            load_results(logits, args.gate_logits, row, 0, index);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] *= inv_rms * norm_weights[i] * sigmoid(logits[i]);
            }
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            mean[i] += values[i] / STREAMS;
        }
    }
    if (GATED) {
        start_branch(args.read, row, column, mean);
    } else {
        store_float4(args.read.input + row * N_EMBD + column, mean);
    }
}
