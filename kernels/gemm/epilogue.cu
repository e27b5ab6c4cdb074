// Turns one matrix's products into results: stores them, or adds them to the residual if ADD.
// A thread takes four results (x) of one token (y).
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;
    float* out;                  // [tokens][rows]
    const float* token_factors;  // [tokens], or null
};

extern "C" __global__ void __launch_bounds__(THREADS) epilogue(const __grid_constant__ Args a) {
    const int rows = a.results.matrices[0].rows, row = 4 * (blockIdx.x * THREADS + threadIdx.x);
    await_previous_kernel();
    allow_next_kernel();
    if (row >= rows) return;
    float v[4], old[4] = {};
    float* out = a.out + (size_t)blockIdx.y * rows + row;
    if (ADD && rows % 4 == 0) load_float4(old, out);
    load_results(v, a.results, blockIdx.y, 0, row);
    if (a.token_factors) {
        UNROLL for (int i = 0; i < 4; i++) v[i] *= a.token_factors[blockIdx.y];
    }
    if (rows % 4 == 0) {
        UNROLL for (int i = 0; i < 4; i++) v[i] += old[i];
        store_float4(out, v);
    } else {
        UNROLL for (int i = 0; i < 4; i++)
            if (row + i < rows) out[i] = v[i] + (ADD ? out[i] : 0.f);
    }
}
