// Adds the SiLU of a dilated causal convolution to the streams. It changes no state or record, so
// an earlier input comes from the chunk if it is there, and otherwise from what earlier chunks
// left.
//
// Parameters: CONV_KERNEL, DILATION; WEIGHT_IS_F16 or WEIGHT_IS_BF16, or else it is F32.
#include "ngram/ngram_pass.cuh"

__forceinline__ float load_weight(const Args& args, int index) {
    if constexpr (WEIGHT_IS_F16) {
        return f16_to_f32(((const u16*)args.weight)[index]);
    } else if constexpr (WEIGHT_IS_BF16) {
        return __uint_as_float((u32)((const u16*)args.weight)[index] << 16);
    } else {
        return ((const float*)args.weight)[index];
    }
}

// Returns the input at a position of a row's own text. `first_row` is its sequence's first.
__forceinline__ const Input& input_at(const Args& args, int row, int first_row, int position) {
    const StateSlots slots = args.slots[args.sequences[row]];
    if (position >= args.visible[row]) {
        const int node = ancestor_at(args, row, position - args.visible[row]);
        const int node_row = row - (own_node(args, row) - node);
        return node_row >= first_row ? args.inputs[node_row]
                                     : args.records[slots.first_record + node];
    }
    // So many tokens were committed before the chunk.
    const int num_earlier = min(args.positions[first_row], args.visible[first_row]);
    if (position >= num_earlier) {
        return args.inputs[first_row + position - num_earlier];
    }
    return args.states[slots.state_slot].inputs[HISTORY - (num_earlier - position)];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    ngram_conv(const __grid_constant__ Args args) {
    const int row = blockIdx.x;
    const int vector = blockIdx.y * THREADS + threadIdx.x;
    const int first_row = first_row_of_sequence(args, row);
    await_previous_kernel();
    allow_next_kernel();
    if (vector >= VECTORS) {
        return;
    }

    float sums[4] = {};
    #pragma unroll
    for (int tap = 0; tap < CONV_KERNEL; tap++) {
        const int position = args.positions[row] - (CONV_KERNEL - 1 - tap) * DILATION;
        if (position >= 0) {
            const Input& source = input_at(args, row, first_row, position);
            float input[4];
            load_float4(input, (const float*)&source.vectors[vector]);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[i] += input[i] * load_weight(args, (4 * vector + i) * CONV_KERNEL + tap);
            }
        }
    }

    float* x = args.x + (size_t)row * CHANNELS + 4 * vector;
    float values[4];
    load_float4(values, x);
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] += sums[i] / (1.f + expf(-sums[i]));
    }
    store_float4(x, values);
}
