// Runs matmul.cuh on rows that group.cu has sorted by expert: gate and up if GATED, or else down.
// A block takes some rows of one matrix (x) and a tile of one expert's tokens (y). Its results are
// final, with scales and bias.
//
// Parameters: those of matmul.cuh, and GATED.
#include "gemm/matmul.cuh"
#include "moe/experts.cuh"

struct Args {
    ExpertTable table;
    ExpertMatrix matrices[2];   // gate and up if GATED, else down alone
    const int* tile_experts;    // [tile]; negative past the last tile
    const int* sorted_rows;     // [tile][BLOCK_TOKENS]: a row of the batch, or -1 for padding
    const u8* x;                // FP16, by row if GATED, else in the order of `sorted_rows`
    const float* token_scales;  // in the order of `x`
    float* out;                 // [tile][BLOCK_TOKENS][matrix][matrix row]
};

extern "C" __global__ void __launch_bounds__(THREADS)
    expert_matmul(const __grid_constant__ Args args) {
    __shared__ int tokens[BLOCK_TOKENS];  // indices into `x`, or negative for padding
    __shared__ float scales[BLOCK_TOKENS];
    await_previous_kernel();
    const int expert = args.tile_experts[blockIdx.y];
    if (expert < 0) {
        return;
    }
    for (int i = threadIdx.x; i < BLOCK_TOKENS; i += THREADS) {
        const int position = blockIdx.y * BLOCK_TOKENS + i;
        const int row = args.sorted_rows[position];
        tokens[i] = GATED || row < 0 ? row : position;
        scales[i] = row < 0 ? 0.f : args.token_scales[tokens[i]];
    }

    // Along x come the blocks of the first matrix, and then those of the second.
    const int rows = args.matrices[0].rows;
    const int matrix_blocks = ceil_div(rows, BLOCK_ROWS);
    const int which = GATED && blockIdx.x >= matrix_blocks ? 1 : 0;
    const u8* data =
        matrix_data(args.table, args.table.locations[expert], GATED ? which : MATRIX_DOWN);
    const Matrix matrix = matrix_of(args.matrices[which], expert, data);
    const int stride = GATED ? 2 * rows : rows;
    float* out = args.out + (size_t)blockIdx.y * BLOCK_TOKENS * stride + which * rows;
    __syncthreads();

    with_format<A, B, A>(which, [&](auto format) {
        const int first_row = (blockIdx.x - which * matrix_blocks) * BLOCK_ROWS;
        const auto token_of = [&](int i) {
            return tokens[i];
        };
        const auto store = [&](int i, int row, float dot) {
            if (tokens[i] >= 0) {
                out[i * stride + row] = scale_and_bias(matrix, dot * scales[i], row);
            }
        };
        run_matmul<decltype(format)>(matrix, first_row, args.x, token_of, store);
    });
}
