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
        load_gate_inputs(values, args.results, row, column);
        store_float4(args.out + (size_t)row * RANK + column, values);
    }
    if (threadIdx.x == 0) {
        store_write_logits(args.read, args.results, row);
    }
}
