// Runs matmul.cuh for a block-diagonal matrix, whose groups each have their own part of the input.
// A block takes a tile of the tokens (x), some rows of one group (y) and one split of the columns
// (z). In the input and in the results, each group of each token counts as a token.
#include "gemm/matmul.cuh"

struct Args {
    GemmResults results;  // Its one matrix is the first group, which the others follow.
    const u8* x;          // FP16 [tokens][groups][COLUMNS]
    long long groups;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    grouped_matmul(const __grid_constant__ Args args) {
    const GemmResults& results = args.results;
    const int groups = args.groups;
    const int group = blockIdx.y % groups;
    Matrix matrix = results.matrices[0];
    matrix.data += (size_t)group * matrix.rows * bytes_of<A>(COLUMNS);

    const auto token_of = [&](int i) {
        const int token = ((int)blockIdx.x * BLOCK_TOKENS + i) * groups + group;
        return token < results.tokens ? token : -1;
    };
    const size_t split_offset = (size_t)blockIdx.z * results.tokens * results.stride;
    float* out = (float*)results.accumulators + split_offset;
    const auto store = [&](int i, int row, float dot) {
        const int token = token_of(i);
        if (token >= 0) {
            out[(size_t)token * results.stride + row] = dot;
        }
    };
    run_matmul<A>(matrix, blockIdx.y / groups * BLOCK_ROWS, args.x, token_of, store);
}
