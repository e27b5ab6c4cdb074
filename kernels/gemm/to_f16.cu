// Prepares tokens for the tensor cores. Each becomes FP16 values and one float scale, so that no
// size of activation overflows.
//
// The input is x, with an RMS norm if NORM. If GATED, it is instead the activation of the results
// of gate and up. A block takes a token, and keeps its COLUMNS values in registers.
//
// Parameters: COLUMNS, NORM, GATED, GATE_FUNCTION, GATE_LIMIT_BITS.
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

constexpr int GROUPS = COLUMNS / 4;  // of four values
constexpr int ROUNDS = ceil_div(GROUPS, THREADS);
constexpr float SCALED_MAX = 4096.f;  // what a token's largest magnitude becomes

extern "C" __global__ void __launch_bounds__(THREADS) to_f16(const __grid_constant__ Args args) {
    __shared__ float scratch[2][WARP_SIZE];
    const size_t token = blockIdx.x;
    await_previous_kernel();
    allow_next_kernel();
    if (args.sorted_rows && args.sorted_rows[token] < 0) {
        return;
    }

    float values[ROUNDS][4];
    float sum_squares = 0.f;
    float abs_max = 1e-30f;
    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int column = 4 * (round * THREADS + threadIdx.x);
        if (column >= COLUMNS) {
            break;
        }
        if (GATED) {
            float gate[4];
            float up[4];
            load_results(gate, args.results, token, 0, column);
            load_results(up, args.results, token, 1, column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[round][i] =
                    gated_activation(gate[i], up[i], GATE_FUNCTION, float_of_bits(GATE_LIMIT_BITS));
            }
        } else {
            load_float4(values[round], args.x + token * COLUMNS + column);
        }
        if (NORM) {
            float weights[4];
            load_float4(weights, args.norm_weight + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                sum_squares += values[round][i] * values[round][i];
                values[round][i] *= weights[i];
            }
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            abs_max = fmaxf(abs_max, fabsf(values[round][i]));
        }
    }

    abs_max = block_max(abs_max, scratch[0]);
    float inv_rms = 1.f;
    if (NORM) {
        inv_rms = rsqrtf(block_sum(sum_squares, scratch[1]) / COLUMNS + args.eps);
    }
    const float inv_scale = SCALED_MAX / abs_max;
    if (threadIdx.x == 0) {
        args.token_scales[token] = inv_rms * abs_max / SCALED_MAX;
    }

    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int group = round * THREADS + threadIdx.x;
        if (group >= GROUPS) {
            break;
        }
        const u32 low = pack_f16x2(values[round][0] * inv_scale, values[round][1] * inv_scale);
        const u32 high = pack_f16x2(values[round][2] * inv_scale, values[round][3] * inv_scale);
        args.out[token * GROUPS + group] = make_uint2(low, high);
    }
}
