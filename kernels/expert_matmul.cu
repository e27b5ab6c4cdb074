// matmul.cuh for picks that are grouped by expert: gate and up if GATED, or else down.
// A block takes some rows of one matrix (x) and a tile of one expert's picks (y). Its results are finished.
#include "experts.cuh"
#include "matmul.cuh"

struct Args {
    Shelf shelf;
    Stacked parts[2];
    const int* tile_experts;  // negative past the last tile
    const int* sources;       // [tile][TOKENS]: the pick's row, or negative for padding
    const u8* x;              // halves, by row if GATED, else as `sources`
    const float* token_scale;
    float* out;  // [tile][TOKENS][matrix][row]
};

extern "C" __global__ void __launch_bounds__(THREADS) expert_matmul(const __grid_constant__ Args a) {
    __shared__ int tokens[TOKENS];
    __shared__ float scales[TOKENS];
    await_previous_kernel();
    const int expert = a.tile_experts[blockIdx.y];
    if (expert < 0) return;
    for (int i = threadIdx.x; i < TOKENS; i += THREADS) {
        const int at = blockIdx.y * TOKENS + i, row = a.sources[at];
        tokens[i] = GATED || row < 0 ? row : at;
        scales[i] = row < 0 ? 0.f : a.token_scale[tokens[i]];
    }
    const int rows = a.parts[0].rows, blocks = ceil_div(rows, BLOCK_ROWS), which = GATED && blockIdx.x >= blocks;
    const Matrix m = a.parts[which].of(expert, a.shelf.matrix(a.shelf.places[expert], GATED ? which : 2));
    const int stride = GATED ? 2 * rows : rows;
    float* out = a.out + (size_t)blockIdx.y * TOKENS * stride + which * rows;
    __syncthreads();
    with_format<A, B, A>(which, [&](auto q) {
        multiply<decltype(q)>(
            m, (blockIdx.x - which * blocks) * BLOCK_ROWS, a.x, [&](int i) { return tokens[i]; },
            [&](int i, int row, float sum) {
                if (tokens[i] >= 0) out[i * stride + row] = m.finish(sum * scales[i], row);
            });
    });
}
