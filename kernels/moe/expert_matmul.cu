// matmul.cuh for picks that are grouped by expert: gate and up if GATED, or else down.
// A block takes some rows of one matrix (x) and a tile of one expert's picks (y). Its results are finished.
#include "moe/experts.cuh"
#include "gemm/matmul.cuh"

struct Args {
    ExpertTable table;
    ExpertMatrix matrices[2];   // gate and up if GATED, else down alone
    const int* tile_experts;    // [tile]; negative past the last tile
    const int* sorted_rows;     // [tile][BLOCK_TOKENS]: a row of the batch, or -1 for padding
    const u8* x;                // FP16, by row if GATED, else in the order of `sorted_rows`
    const float* token_scales;  // in the order of `x`
    float* out;                 // [tile][BLOCK_TOKENS][matrix][matrix row]
};

extern "C" __global__ void __launch_bounds__(THREADS) expert_matmul(const __grid_constant__ Args a) {
    __shared__ int tokens[BLOCK_TOKENS];
    __shared__ float scales[BLOCK_TOKENS];
    await_previous_kernel();
    const int expert = a.tile_experts[blockIdx.y];
    if (expert < 0) return;
    for (int i = threadIdx.x; i < BLOCK_TOKENS; i += THREADS) {
        const int at = blockIdx.y * BLOCK_TOKENS + i, row = a.sorted_rows[at];
        tokens[i] = GATED || row < 0 ? row : at;
        scales[i] = row < 0 ? 0.f : a.token_scales[tokens[i]];
    }
    const int rows = a.matrices[0].rows, blocks = ceil_div(rows, BLOCK_ROWS), which = GATED && blockIdx.x >= blocks;
    const Matrix m = matrix_of(a.matrices[which], expert, matrix_data(a.table, a.table.locations[expert], GATED ? which : 2));
    const int stride = GATED ? 2 * rows : rows;
    float* out = a.out + (size_t)blockIdx.y * BLOCK_TOKENS * stride + which * rows;
    __syncthreads();
    with_format<A, B, A>(which, [&](auto q) {
        run_matmul<decltype(q)>(
            m, (blockIdx.x - which * blocks) * BLOCK_ROWS, a.x, [&](int i) { return tokens[i]; },
            [&](int i, int row, float sum) {
                if (tokens[i] >= 0) out[i * stride + row] = scale_and_bias(m, sum * scales[i], row);
            });
    });
}
