// Runs matmul.cuh for up to three matrices. A block takes a tile of the tokens (x), some rows of
// one matrix (y) and one split of the columns (z).
#include "gemm/matmul.cuh"

struct Args {
    GemmResults results;  // this kernel writes their accumulators
    const u8* x;          // FP16 [tokens][COLUMNS]
};

extern "C" __global__ void __launch_bounds__(THREADS) matmul(const __grid_constant__ Args args) {
    const GemmResults& results = args.results;

    // Along y come the blocks of the first matrix, then those of the second and the third.
    int which = 0;
    int row_block = blockIdx.y;
    while (true) {
        const int blocks = ceil_div(results.matrices[which].rows, BLOCK_ROWS);
        if (row_block < blocks) {
            break;
        }
        row_block -= blocks;
        which++;
    }

    const auto token_of = [&](int i) {
        const int token = (int)blockIdx.x * BLOCK_TOKENS + i;
        return token < results.tokens ? token : -1;
    };
    with_format<A, B, C>(which, [&](auto format) {
        const Matrix& matrix = results.matrices[which];
        const size_t split_offset = (size_t)blockIdx.z * results.tokens * results.stride;
        float* out = (float*)results.accumulators + split_offset + matrix.out_offset;
        const auto store = [&](int i, int row, float dot) {
            const int token = blockIdx.x * BLOCK_TOKENS + i;
            if (token < results.tokens) {
                out[(size_t)token * results.stride + row] = dot;
            }
        };
        run_matmul<decltype(format)>(matrix, row_block * BLOCK_ROWS, args.x, token_of, store);
    });
}
