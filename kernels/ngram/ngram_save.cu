// Keeps a chunk's inputs to the convolution. A tree's node writes its record, and a sequence's last
// committed row updates the history. The blocks of all other rows end at once.
#include "ngram/ngram_pass.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    ngram_save(const __grid_constant__ Args args) {
    const int row = blockIdx.x;
    const int vector = blockIdx.y * THREADS + threadIdx.x;
    const int sequence = args.sequences[row];
    const StateSlots slots = args.slots[sequence];
    await_previous_kernel();
    allow_next_kernel();
    if (vector >= VECTORS) {
        return;
    }

    if (is_tree_node(args, row)) {
        Input& record = args.records[slots.first_record + own_node(args, row)];
        record.vectors[vector] = args.inputs[row].vectors[vector];
        return;
    }
    const int next = row + 1;
    if (next < (int)gridDim.x && args.sequences[next] == sequence && !is_tree_node(args, next)) {
        return;
    }
    const int first_row = first_row_of_sequence(args, row);
    const auto input = [&](int i) -> const Input& {
        return args.inputs[first_row + i];
    };
    const bool fresh = args.positions[first_row] == 0;
    push_inputs(args.states[slots.state_slot], vector, fresh, next - first_row, input);
}
