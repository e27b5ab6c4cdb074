// Turns one matrix's accumulators into results. It stores them, or adds them to the residual stream
// if ADD. A thread takes four results (x) of one token (y).
//
// Parameters: ADD.
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;
    float* out;                  // [tokens][rows]
    const float* token_factors;  // [tokens], or null
};

extern "C" __global__ void __launch_bounds__(THREADS) epilogue(const __grid_constant__ Args args) {
    const int rows = args.results.matrices[0].rows;
    const int row = 4 * (blockIdx.x * THREADS + threadIdx.x);
    await_previous_kernel();
    allow_next_kernel();
    if (row >= rows) {
        return;
    }

    const u32 token = blockIdx.y;
    float* out = args.out + (size_t)token * rows + row;

    float residual[4] = {};
    if (ADD && rows % 4 == 0) {
        load_float4(residual, out);
    }
    float values[4];
    load_results(values, args.results, token, 0, row);
    if (args.token_factors) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] *= args.token_factors[token];
        }
    }

    if (rows % 4 == 0) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] += residual[i];
        }
        store_float4(out, values);
    } else {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            if (row + i < rows) {
                out[i] = values[i] + (ADD ? out[i] : 0.f);
            }
        }
    }
}
