// Copies 16-byte chunks from mapped host memory. The blocks are few and small, so that other
// kernels run beside them.
//
// Parameters: LOADS_IN_FLIGHT, for each thread.
#include "common.cuh"

struct Args {
    const uint4* source;
    uint4* out;
    long long chunks;
};

extern "C" __global__ void __launch_bounds__(THREADS) upload(const __grid_constant__ Args args) {
    await_previous_kernel();
    const long long stride = (long long)gridDim.x * THREADS * LOADS_IN_FLIGHT;
    const long long start = blockIdx.x * THREADS * LOADS_IN_FLIGHT + threadIdx.x;
    for (long long first = start; first < args.chunks; first += stride) {
        uint4 loaded[LOADS_IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const long long chunk = first + i * THREADS;
            if (chunk < args.chunks) {
                loaded[i] = args.source[chunk];
            }
        }
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const long long chunk = first + i * THREADS;
            if (chunk < args.chunks) {
                args.out[chunk] = loaded[i];
            }
        }
    }
}
