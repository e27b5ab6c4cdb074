// Norms and gates the results, with ROW_BLOCKS blocks to a row and a warp to a head. Now that nothing reads them, it
// also keeps the convolution's inputs: a node's in its record, and a run's in the state, by blocks after the rows'.
#include "delta_net/delta_pass.cuh"

constexpr int ROW_BLOCKS = ceil_div(VALUE_HEADS, WARPS), SEQUENCE_BLOCKS = ceil_div(CHANNELS, 4 * THREADS);

__forceinline__ void keep_run(const Args& a, int sequence, int channel) {
    const Span span(a, sequence);
    await_previous_kernel();
    allow_next_kernel();
    if (channel < CHANNELS && (span.first < span.tree || span.fresh))
        shift_recent(*span.state, channel, span.tree - span.first, span.fresh,
                     [&](float* to, int i) { load_results(to, a.qkv_gate, span.first + i, 0, channel); });
}

__forceinline__ void keep_node(const Args& a, int row, int thread) {
    const Span span = Span::of_row(a, row);
    for (int channel = 4 * thread; channel < CHANNELS; channel += 4 * ROW_BLOCKS * THREADS) {
        float v[4];
        load_results(v, a.qkv_gate, row, 0, channel);
        UNROLL for (int i = 0; i < 4; i++) span.records[span.node(row)].input[channel + i] = v[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_epilogue(const __grid_constant__ Args a) {
    if (const int block = (int)blockIdx.x - a.rows * ROW_BLOCKS; block >= 0)
        return keep_run(a, block / SEQUENCE_BLOCKS, 4 * (block % SEQUENCE_BLOCKS * THREADS + threadIdx.x));
    const int row = blockIdx.x / ROW_BLOCKS, thread = blockIdx.x % ROW_BLOCKS * THREADS + threadIdx.x;
    const int head = thread / 32, at = thread % 32 * 4;
    const bool inside = head < VALUE_HEADS && at < VALUE_DIM, in_tree = is_tree_node(a, row);
    float v[4] = {}, gates[4] = {}, norm[4], squares = 0.f;
    load_float4(norm, a.head_norm_weight + at % VALUE_DIM);
    await_previous_kernel();
    allow_next_kernel();
    float* out = a.out + (size_t)row * VALUES + head * VALUE_DIM + at;
    if (inside) load_float4(v, out), load_results(gates, a.qkv_gate, row, 1, head * VALUE_DIM + at);
    UNROLL for (int i = 0; i < 4; i++) v[i] *= rsqrtf((float)KEY_DIM), squares += v[i] * v[i];  // q's own factor
    const float factor = rsqrtf(warp_sum(squares) / VALUE_DIM + a.eps);
    UNROLL for (int i = 0; i < 4; i++) v[i] = swiglu(gates[i], v[i] * factor * norm[i]);
    if (inside) store_float4(out, v);
    if (in_tree) keep_node(a, row, thread);
}
