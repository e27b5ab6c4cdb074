// Makes q, k, v and the gates of all rows. A warp takes a row (x), and a share (y) of its tasks.
// There is a task for each head of q, k and v, and a last one for the gates. KDA's gates come
// from kda_gates instead.
#include "delta_net/delta_window.cuh"

constexpr int FIRST_VALUE_TASK = 2 * KEY_HEADS;
constexpr int GATES_TASK = FIRST_VALUE_TASK + VALUE_HEADS;
constexpr int TASKS = CHANNEL_DECAY ? GATES_TASK : GATES_TASK + 1;

// Writes the gates of all of a row's heads.
__forceinline__ void write_gates(const Args& args, int row) {
    for (int head = threadIdx.x % WARP_SIZE; head < VALUE_HEADS; head += WARP_SIZE) {
        const NarrowRow beta(MATRIX_BETA, head);
        const NarrowRow alpha(MATRIX_ALPHA, head);
        const float beta_logit = load_result(args.narrow, row, beta.matrix, beta.row);
        const float dt =
            load_result(args.narrow, row, alpha.matrix, alpha.row) + args.dt_bias[head];
        args.gates[row * VALUE_HEADS + head] = gates_of(beta_logit, dt, args.ssm_a[head]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_inputs(const __grid_constant__ Args args) {
    const int row = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
    const int dim = threadIdx.x % WARP_SIZE * 4;
    if (row >= args.rows) {
        return;
    }
    const ConvWindow window(args, Span::of_row(args, row), row);
    await_previous_kernel();
    allow_next_kernel();

    for (int task = blockIdx.y; task < TASKS; task += gridDim.y) {
        float values[4];
        if (task < FIRST_VALUE_TASK) {
            const int which = task / KEY_HEADS;
            const int key_head = task % KEY_HEADS;
            if (window.normed_head(args, values, which, key_head)) {
                uint2 high;
                uint2 low;
                split_pair(values[0], values[1], high.x, low.x);
                split_pair(values[2], values[3], high.y, low.y);
                auto& parts = args.normed_qk[row * KEY_HEADS + key_head].parts[which];
                *(uint2*)(parts[HIGH] + dim) = high;
                *(uint2*)(parts[LOW] + dim) = low;
            }
        } else if (task == GATES_TASK) {
            write_gates(args, row);
        } else if (dim < VALUE_DIM) {
            const int column = (task - FIRST_VALUE_TASK) * VALUE_DIM + dim;
            window.convolve(args, values, FIRST_VALUE_CHANNEL + column);
            store_float4(args.out + (size_t)row * VALUES + column, values);
        }
    }
}
