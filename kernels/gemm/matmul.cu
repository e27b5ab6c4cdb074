// matmul.cuh for up to three matrices. A block takes a tile of the tokens (x) and some rows of one matrix (y).
#include "gemm/matmul.cuh"

struct Args {
    GemmResults results;  // this kernel writes their accumulators
    const u8* x;          // FP16 [tokens][COLUMNS]
};

extern "C" __global__ void __launch_bounds__(THREADS) matmul(const __grid_constant__ Args a) {
    const GemmResults& p = a.results;
    int which = 0, block = blockIdx.y;
    for (int blocks; block >= (blocks = ceil_div(p.matrices[which].rows, BLOCK_ROWS)); which++) block -= blocks;
    const auto source = [&](int i) { return (int)blockIdx.x * BLOCK_TOKENS + i < p.tokens ? (int)blockIdx.x * BLOCK_TOKENS + i : -1; };
    with_format<A, B, C>(which, [&](auto q) {
        const Matrix& m = p.matrices[which];
        float* out = (float*)p.accumulators + (size_t)blockIdx.z * p.tokens * p.stride + m.out_offset;
        run_matmul<decltype(q)>(m, block * BLOCK_ROWS, a.x, source, [&](int i, int row, float sum) {
            const int token = blockIdx.x * BLOCK_TOKENS + i;
            if (token < p.tokens) out[(size_t)token * p.stride + row] = sum;
        });
    });
}
