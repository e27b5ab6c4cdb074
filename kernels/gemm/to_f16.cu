// Prepares tokens for tensor cores. Each becomes halves and one float scale, so no size of activation overflows.
// The input is x, with an RMS norm if NORM, or else, if GATED, the activation of the products of gate and up.
// A block takes a token and keeps its COLUMNS values in registers.
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;       // of gate and up, only if GATED
    const float* x;            // [tokens][COLUMNS], only if not GATED
    const float* norm_weight;  // [COLUMNS], only if NORM
    uint2* out;                // FP16 [tokens][COLUMNS]
    float* token_scales;       // [tokens]; may be the same array as in `results`
    const int* sorted_rows;    // [tokens], or null; negative for padding, which is skipped
    float eps;
    int padding;
};

constexpr int ROUNDS = ceil_div(COLUMNS / 4, THREADS);
constexpr float LARGEST = 4096.f;

extern "C" __global__ void __launch_bounds__(THREADS) to_f16(const __grid_constant__ Args a) {
    __shared__ float scratch[2][32];
    const size_t token = blockIdx.x;
    await_previous_kernel();
    allow_next_kernel();
    if (a.sorted_rows && a.sorted_rows[token] < 0) return;
    float v[ROUNDS][4], squares = 0.f, top = 1e-30f;
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int column = 4 * (r * THREADS + threadIdx.x);
        if (column >= COLUMNS) break;
        float other[4];
        if (GATED) {
            load_results(v[r], a.results, token, 0, column), load_results(other, a.results, token, 1, column);
            UNROLL for (int i = 0; i < 4; i++) v[r][i] = gated_activation<CLAMPED>(v[r][i], other[i]);
        } else {
            load_float4(v[r], a.x + token * COLUMNS + column);
        }
        if (NORM) {
            load_float4(other, a.norm_weight + column);
            UNROLL for (int i = 0; i < 4; i++) squares += v[r][i] * v[r][i], v[r][i] *= other[i];
        }
        UNROLL for (int i = 0; i < 4; i++) top = fmaxf(top, fabsf(v[r][i]));
    }
    top = block_max(top, scratch[0]);
    const float factor = NORM ? rsqrtf(block_sum(squares, scratch[1]) / COLUMNS + a.eps) : 1.f, k = LARGEST / top;
    if (threadIdx.x == 0) a.token_scales[token] = factor * top / LARGEST;
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int at = r * THREADS + threadIdx.x;
        if (at >= COLUMNS / 4) break;
        a.out[token * (COLUMNS / 4) + at] =
            make_uint2(pack_f16x2(v[r][0] * k, v[r][1] * k), pack_f16x2(v[r][2] * k, v[r][3] * k));
    }
}
