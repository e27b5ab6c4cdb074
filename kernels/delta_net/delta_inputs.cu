// Makes q, k, v and the gates of all rows. A warp takes a row (x), and a share (y) of its tasks.
// There is a task for each head of q, k and v, and a last one for the gates.
#include "delta_net/delta_window.cuh"

constexpr int FIRST_VALUE_TASK = 2 * KEY_HEADS;
constexpr int GATES_TASK = FIRST_VALUE_TASK + VALUE_HEADS;

// Writes the gates of all of a row's heads. A lane takes four heads at a time.
__forceinline__ void write_gates(const Args& args, int row) {
    for (int first_head = threadIdx.x % WARP_SIZE * 4; first_head < VALUE_HEADS;
         first_head += 4 * WARP_SIZE) {
        float betas[4];
        float alphas[4];
        load_results(betas, args.beta_alpha, row, MATRIX_BETA, first_head);
        load_results(alphas, args.beta_alpha, row, MATRIX_ALPHA, first_head);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const int head = first_head + i;
            if (head < VALUE_HEADS) {
                const float dt = alphas[i] + args.dt_bias[head];
                args.gates[row * VALUE_HEADS + head] = gates_of(betas[i], dt, args.ssm_a[head]);
            }
        }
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

    for (int task = blockIdx.y; task <= GATES_TASK; task += gridDim.y) {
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
