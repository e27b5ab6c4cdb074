// Finishes the first projection of gated streams, for a GEMM. A block takes a row.
//
// Parameters: N_EMBD, RANK.
#include "streams/streams.cuh"

struct Args {
    GemmResults results;  // of down, and of inject if there is one
    StreamRead read;
    float* out;  // [row][RANK]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gate_inputs(const __grid_constant__ Args args) {
    const int row = blockIdx.x;
    await_previous_kernel();
    allow_next_kernel();

    for (int column = 4 * threadIdx.x; column < RANK; column += 4 * THREADS) {
        float values[4];
        load_results(values, args.results, row, MATRIX_DOWN, column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = gate_input(values[i]);
        }
        store_float4(args.out + (size_t)row * RANK + column, values);
    }
    if (threadIdx.x == 0 && args.results.matrices[MATRIX_INJECT].rows > 0) {
        float logits[STREAMS];
        load_results(logits, args.results, row, MATRIX_INJECT, 0);
        #pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            args.read.mixing[(size_t)row * MIXING_FLOATS + stream] = logits[stream] / STREAMS;
        }
    }
}
