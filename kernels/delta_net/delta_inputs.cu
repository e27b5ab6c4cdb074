// Makes q, k, v and the rates of all rows. A warp takes a row (x), and a share (y) of its parts:
// the heads of q, k and v, and last the rates.
#include "delta_net/delta_window.cuh"

constexpr int LAST_PART = 2 * KEY_HEADS + VALUE_HEADS;

__forceinline__ void write_rates(const Args& a, int row) {
    for (int first = threadIdx.x % 32 * 4; first < VALUE_HEADS; first += 128) {
        float strengths[4], steps[4];
        load_results(strengths, a.beta_alpha, row, 0, first), load_results(steps, a.beta_alpha, row, 1, first);
        UNROLL for (int i = 0; i < 4; i++)
            if (const int head = first + i; head < VALUE_HEADS)
                a.gates[row * VALUE_HEADS + head] = rates_of(strengths[i], steps[i] + a.dt_bias[head], a.ssm_a[head]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_inputs(const __grid_constant__ Args a) {
    const int row = blockIdx.x * WARPS + threadIdx.x / 32, at = threadIdx.x % 32 * 4;
    if (row >= a.rows) return;
    const Window window(a, Span::of_row(a, row), row);
    await_previous_kernel();
    allow_next_kernel();
    for (int part = blockIdx.y; part <= LAST_PART; part += gridDim.y) {
        float v[4];
        if (part < 2 * KEY_HEADS) {
            const int which = part / KEY_HEADS, key_head = part % KEY_HEADS;
            if (window.direction(a, v, which, key_head)) {
                uint2 high, low;
                split_pair(v[0], v[1], high.x, low.x), split_pair(v[2], v[3], high.y, low.y);
                auto& halves = a.normed_qk[row * KEY_HEADS + key_head].halves[which];
                *(uint2*)(halves[HIGH] + at) = high, *(uint2*)(halves[LOW] + at) = low;
            }
        } else if (part == LAST_PART) {
            write_rates(a, row);
        } else if (at < VALUE_DIM) {
            const int value = (part - 2 * KEY_HEADS) * VALUE_DIM + at;
            window.convolve(a, v, FIRST_VALUE + value);
            store_float4(a.out + (size_t)row * VALUES + value, v);
        }
    }
}
