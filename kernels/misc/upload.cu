// Copies 16-byte chunks from mapped host memory. The blocks are few and small, so that other kernels run beside them.
#include "common.cuh"

struct Args {
    const uint4* source;
    uint4* out;
    long long chunks;
};

extern "C" __global__ void __launch_bounds__(THREADS) upload(const __grid_constant__ Args a) {
    await_previous_kernel();
    const long long step = (long long)gridDim.x * THREADS * LOADS_IN_FLIGHT;
    for (long long first = blockIdx.x * THREADS * LOADS_IN_FLIGHT + threadIdx.x; first < a.chunks; first += step) {
        uint4 chunks[LOADS_IN_FLIGHT];
        UNROLL for (int j = 0; j < LOADS_IN_FLIGHT; j++)
            if (first + j * THREADS < a.chunks) chunks[j] = a.source[first + j * THREADS];
        UNROLL for (int j = 0; j < LOADS_IN_FLIGHT; j++)
            if (first + j * THREADS < a.chunks) a.out[first + j * THREADS] = chunks[j];
    }
}
