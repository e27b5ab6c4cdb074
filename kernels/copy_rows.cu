// Gathers or scatters rows of 16-byte chunks, a block to a row. A null index list stands for 0, 1, 2...
#include "common.cuh"

struct Args {
    const uint4* from;
    const int* from_rows;
    uint4* to;
    const int* to_rows;
    long long chunks;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_rows(const __grid_constant__ Args a) {
    const uint4* from = a.from + (a.from_rows ? a.from_rows[blockIdx.x] : blockIdx.x) * a.chunks;
    uint4* to = a.to + (a.to_rows ? a.to_rows[blockIdx.x] : blockIdx.x) * a.chunks;
    await_previous_kernel();
    admit_next_kernel();
    for (int i = threadIdx.x; i < a.chunks; i += THREADS) to[i] = from[i];
}
