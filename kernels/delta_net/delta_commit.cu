// Adds the records of a path to a state. A block takes a slice of a head, and a share of the channels.
#include "delta_net/delta_slice.cuh"

struct Args {
    RecurrentState* state;
    const NodeRecord* records;
    const int* path;  // [path_length]: nodes, from the root down
    int path_length;
    int padding;
};

extern "C" __global__ void __launch_bounds__(THREADS) delta_commit(const __grid_constant__ Args a) {
    await_previous_kernel();
    allow_next_kernel();
    Slice memory;
    memory.load(*a.state);
    const float log = a.records[a.path[a.path_length - 1]].heads[Slice::head()].log;
    memory.scale(expf(log));
    for (int i = 0; i < a.path_length; i++) memory.add(a.records[a.path[i]].heads[Slice::head()], log);
    memory.store(*a.state);
    for (int channel = 4 * (blockIdx.x * THREADS + threadIdx.x); channel < CHANNELS; channel += 4 * THREADS * gridDim.x)
        shift_recent(*a.state, channel, a.path_length, false,
                     [&](float* to, int i) { load_unaligned(to, a.records[a.path[i]].input + channel); });
}
