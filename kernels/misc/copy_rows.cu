// Gathers or scatters rows of 16-byte chunks, a block to a row. A null index list stands for 0, 1, 2...
#include "common.cuh"

struct Args {
    const uint4* source;
    const int* source_rows;  // [blocks], or null
    uint4* out;
    const int* out_rows;     // [blocks], or null
    long long row_chunks;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_rows(const __grid_constant__ Args a) {
    const uint4* from = a.source + (a.source_rows ? a.source_rows[blockIdx.x] : blockIdx.x) * a.row_chunks;
    uint4* to = a.out + (a.out_rows ? a.out_rows[blockIdx.x] : blockIdx.x) * a.row_chunks;
    await_previous_kernel();
    allow_next_kernel();
    for (int i = threadIdx.x; i < a.row_chunks; i += THREADS) to[i] = from[i];
}
