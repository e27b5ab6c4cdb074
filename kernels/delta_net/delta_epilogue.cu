// Applies the gated RMS norm to the outputs, with ROW_BLOCKS blocks to a row and a warp to a head.
//
// Now that nothing reads the convolution's old inputs, it also saves the new ones. A node's go to
// its record. A run's go to the state, by SEQUENCE_BLOCKS further blocks for each sequence.
//
// Parameters: SIGMOID_GATE, which is 0 if the gate's activation is SiLU.
#include "delta_net/delta_pass.cuh"

constexpr int ROW_BLOCKS = ceil_div(VALUE_HEADS, WARPS);
constexpr int SEQUENCE_BLOCKS = ceil_div(CHANNELS, 4 * THREADS);

// Shifts a run's last inputs into four channels of its state. It is all that the thread does.
__forceinline__ void save_run_inputs(const Args& args, int sequence, int channel) {
    const Span span(args, sequence);
    await_previous_kernel();
    allow_next_kernel();
    if (channel < CHANNELS && (span.begin < span.tree_begin || span.fresh)) {
        const auto load_input = [&](float* to, int i) {
            load_conv_input(to, args, span.begin + i, channel);
        };
        shift_conv_state(*span.state, channel, span.tree_begin - span.begin, span.fresh,
                         load_input);
    }
}

// Writes this thread's share of a node's input to its record. `thread` counts through the row's
// blocks.
__forceinline__ void save_node_input(const Args& args, int row, int thread) {
    const Span span = Span::of_row(args, row);
    for (int channel = 4 * thread; channel < CHANNELS; channel += 4 * ROW_BLOCKS * THREADS) {
        float values[4];
        load_conv_input(values, args, row, channel);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            span.records[span.node_of(row)].conv_input[channel + i] = values[i];
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_epilogue(const __grid_constant__ Args args) {
    const int further_block = (int)blockIdx.x - args.rows * ROW_BLOCKS;
    if (further_block >= 0) {
        const int sequence = further_block / SEQUENCE_BLOCKS;
        const int channel = 4 * (further_block % SEQUENCE_BLOCKS * THREADS + threadIdx.x);
        save_run_inputs(args, sequence, channel);
        return;
    }

    const int row = blockIdx.x / ROW_BLOCKS;
    const int thread = blockIdx.x % ROW_BLOCKS * THREADS + threadIdx.x;
    const int head = thread / WARP_SIZE;
    const int dim = thread % WARP_SIZE * 4;
    const bool in_range = head < VALUE_HEADS && dim < VALUE_DIM;
    const bool is_node = is_tree_node(args, row);
    float norm_weights[4];
    load_float4(norm_weights, args.head_norm_weight + dim % VALUE_DIM);
    await_previous_kernel();
    allow_next_kernel();

    float* out = args.out + (size_t)row * VALUES + head * VALUE_DIM + dim;
    float values[4] = {};
    float gates[4] = {};
    if (in_range) {
        load_float4(values, out);
        load_gate_logits(gates, args, row, head * VALUE_DIM + dim);
    }
    float sum_squares = 0.f;
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] *= rsqrtf((float)KEY_DIM);  // This is q's scale, which the other kernels omit.
        sum_squares += values[i] * values[i];
    }
    const float inv_rms = rsqrtf(warp_sum(sum_squares) / VALUE_DIM + args.eps);
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        const float normed = values[i] * inv_rms * norm_weights[i];
        values[i] = SIGMOID_GATE ? normed * sigmoid(gates[i]) : swiglu(gates[i], normed);
    }
    if (in_range) {
        store_float4(out, values);
    }
    if (is_node) {
        save_node_input(args, row, thread);
    }
}
