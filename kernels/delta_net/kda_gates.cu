// Makes KDA's gates from their low-rank inputs. A block takes a head (x) for BLOCK_ROWS rows (y).
// It finds either their log decays and beta, or the logits of their output gates (z).
//
// A thread keeps one row of the matrix in registers. The rank and both head sizes are KEY_DIM.
//
// Parameters: BLOCK_ROWS, and the formats A and B of the two matrices.
#include "delta_net/delta_pass.cuh"
#include "quant.cuh"

constexpr int RANK = KEY_DIM;

static_assert(THREADS == KEY_DIM && VALUE_DIM == KEY_DIM);
static_assert(BLOCK_ROWS * RANK * sizeof(float) <= SHARED_BYTES);

template <class Q>
__forceinline__ void dequantize_row(float (&weights)[RANK / RUN_VALUES][RUN_VALUES],
                                    const Matrix& matrix, int row) {
    #pragma unroll
    for (int run = 0; run < RANK / RUN_VALUES; run++) {
        dequantize_run<Q>(weights[run], matrix.data + (size_t)row * bytes_of<Q>(RANK), run);
    }
}

// `dt` is a channel's projection plus its `dt_bias`.
__forceinline__ float log_decay_of(const Args& args, float dt, float ssm_a) {
    if (args.min_log_decay < 0.f) {
        return args.min_log_decay * sigmoid(-ssm_a * dt);
    }
    return ssm_a * softplus_of(dt);
}

extern "C" __global__ void __launch_bounds__(THREADS) kda_gates(const __grid_constant__ Args args) {
    float (*inputs)[RANK] = (float (*)[RANK])dynamic_shared();
    const int head = blockIdx.x;
    const int channel = head * KEY_DIM + threadIdx.x;
    const int first_row = blockIdx.y * BLOCK_ROWS;
    const int count = min(BLOCK_ROWS, args.rows - first_row);
    const int which = blockIdx.z;  // MATRIX_F or MATRIX_G
    const Matrix& matrix = args.low_rank_up[which];

    load_codebook<A>();
    load_codebook<B>();
    __syncthreads();
    float weights[RANK / RUN_VALUES][RUN_VALUES];
    with_format<A, B, A>(
        which, [&](auto format) { dequantize_row<decltype(format)>(weights, matrix, channel); });
    const float scale = matrix.scale ? *matrix.scale : 1.f;
    const float bias = matrix.bias ? matrix.bias[channel] : 0.f;
    const float dt_bias = args.dt_bias[channel];
    const float ssm_a = args.ssm_a[head];
    await_previous_kernel();
    allow_next_kernel();

    for (int index = 4 * threadIdx.x; index < count * RANK; index += 4 * THREADS) {
        float values[4];
        load_results(values, args.narrow, first_row + index / RANK, which, index % RANK);
        store_float4(&inputs[index / RANK][index % RANK], values);
    }
    if (which == MATRIX_F) {
        for (int row = first_row + threadIdx.x; row < first_row + count; row += THREADS) {
            const float beta = sigmoid(load_result(args.narrow, row, MATRIX_KDA_BETA, head));
            args.gates[row * VALUE_HEADS + head] = {beta, 0.f};
        }
    }
    __syncthreads();

    #pragma unroll 1
    for (int i = 0; i < count; i++) {
        float sums[4] = {};
        #pragma unroll
        for (int column = 0; column < RANK; column += 4) {
            float values[4];
            load_float4(values, inputs[i] + column);
            #pragma unroll
            for (int j = 0; j < 4; j++) {
                sums[j] += weights[column / RUN_VALUES][column % RUN_VALUES + j] * values[j];
            }
        }
        const float dot = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        const float result = scaled_and_biased(dot, scale, bias);
        const size_t index = (size_t)(first_row + i) * VALUES + channel;
        if (which == MATRIX_F) {
            args.log_decays[index] = log_decay_of(args, result + dt_bias, ssm_a);
        } else {
            args.gate_logits[index] = result;
        }
    }
}
