// Turns the accumulators of up to three matrices into results, and stores each matrix's in an array
// of its own. A thread takes four results (x) of one token (y) and one matrix (z).
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;
    float* outs[3];  // [tokens][rows]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    store_each(const __grid_constant__ Args args) {
    const int rows = args.results.matrices[blockIdx.z].rows;
    const int row = 4 * (blockIdx.x * THREADS + threadIdx.x);
    await_previous_kernel();
    allow_next_kernel();
    if (row >= rows) {
        return;
    }

    float values[4];
    load_results(values, args.results, blockIdx.y, blockIdx.z, row);
    float* out = args.outs[blockIdx.z] + (size_t)blockIdx.y * rows + row;
    if (rows % 4 == 0) {
        store_float4(out, values);
        return;
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        if (row + i < rows) {
            out[i] = values[i];
        }
    }
}
