// Gathers or scatters rows of 16-byte chunks. A block takes a row. A null list of rows stands for
// 0, 1, 2 and so on.
#include "common.cuh"

struct Args {
    const uint4* source;
    const int* source_rows;  // [blocks], or null
    uint4* out;
    const int* out_rows;  // [blocks], or null
    long long row_chunks;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_rows(const __grid_constant__ Args args) {
    const u32 source_row = args.source_rows ? args.source_rows[blockIdx.x] : blockIdx.x;
    const uint4* source = args.source + source_row * args.row_chunks;
    const u32 out_row = args.out_rows ? args.out_rows[blockIdx.x] : blockIdx.x;
    uint4* out = args.out + out_row * args.row_chunks;
    await_previous_kernel();
    allow_next_kernel();
    for (int chunk = threadIdx.x; chunk < args.row_chunks; chunk += THREADS) {
        out[chunk] = source[chunk];
    }
}
