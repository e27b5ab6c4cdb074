// Prepares tokens for tensor cores. Each becomes halves and one float scale, so no size of activation overflows.
// The input is x, with an RMS norm if NORM, or else, if GATED, the activation of the products of gate and up.
// A block takes a token and keeps its COLUMNS values in registers.
#include "linear.cuh"

struct Args {
    Products products;
    const float* x;
    const float* norm;
    uint2* halves;
    float* token_scale;  // may be that of `products`
    const int* sources;  // or null. A token whose source is negative is padding, and is passed over
    float eps;
    int unused;
};

constexpr int ROUNDS = ceil_div(COLUMNS / 4, THREADS);
constexpr float LARGEST = 4096.f;

extern "C" __global__ void __launch_bounds__(THREADS) to_halves(const __grid_constant__ Args a) {
    __shared__ float scratch[2][32];
    const size_t token = blockIdx.x;
    await_previous_kernel();
    admit_next_kernel();
    if (a.sources && a.sources[token] < 0) return;
    float v[ROUNDS][4], squares = 0.f, top = 1e-30f;
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int column = 4 * (r * THREADS + threadIdx.x);
        if (column >= COLUMNS) break;
        float other[4];
        if (GATED) {
            a.products.load(v[r], token, 0, column), a.products.load(other, token, 1, column);
            UNROLL for (int i = 0; i < 4; i++) v[r][i] = activate<CLAMPED>(v[r][i], other[i]);
        } else {
            load_four(v[r], a.x + token * COLUMNS + column);
        }
        if (NORM) {
            load_four(other, a.norm + column);
            UNROLL for (int i = 0; i < 4; i++) squares += v[r][i] * v[r][i], v[r][i] *= other[i];
        }
        UNROLL for (int i = 0; i < 4; i++) top = fmaxf(top, fabsf(v[r][i]));
    }
    top = block_max(top, scratch[0]);
    const float factor = NORM ? rsqrtf(block_sum(squares, scratch[1]) / COLUMNS + a.eps) : 1.f, k = LARGEST / top;
    if (threadIdx.x == 0) a.token_scale[token] = factor * top / LARGEST;
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int at = r * THREADS + threadIdx.x;
        if (at >= COLUMNS / 4) break;
        a.halves[token * (COLUMNS / 4) + at] =
            make_uint2(pack_halves(v[r][0] * k, v[r][1] * k), pack_halves(v[r][2] * k, v[r][3] * k));
    }
}
