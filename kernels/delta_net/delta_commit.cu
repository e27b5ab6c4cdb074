// Adds the records of a tree's accepted path to a state. A block takes a slice of a head, and a
// share of the convolution's channels.
#include "delta_net/delta_slice.cuh"

struct Args {
    RecurrentState* state;
    const NodeRecord* records;
    const int* path;  // [path_length]: nodes, from the root down
    int path_length;
    int padding;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_commit(const __grid_constant__ Args args) {
    await_previous_kernel();
    allow_next_kernel();

    StateSlice state;
    state.load(*args.state);
    const NodeRecord& last = args.records[args.path[args.path_length - 1]];
    StateSlice::Decays log_decays;
    StateSlice::load_decays(log_decays, last.heads[StateSlice::head()].log_decay);
    state.scale_by_exp(log_decays);
    for (int i = 0; i < args.path_length; i++) {
        state.add(args.records[args.path[i]].heads[StateSlice::head()], log_decays);
    }
    state.store(*args.state);

    const int start = 4 * (blockIdx.x * THREADS + threadIdx.x);
    for (int channel = start; channel < CHANNELS; channel += 4 * THREADS * gridDim.x) {
        const auto load_input = [&](float* to, int i) {
            load_unaligned(to, args.records[args.path[i]].conv_input + channel);
        };
        shift_conv_state(*args.state, channel, args.path_length, /*fresh=*/false, load_input);
    }
}
