// Shifts the records of a draft tree's accepted path into the history of the convolution.
#include "ngram/ngram_history.cuh"

struct Args {
    History* history;
    const Input* records;
    const int* path;  // [path_length]: indices into `records`, from the root down
    int path_length;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    ngram_commit(const __grid_constant__ Args args) {
    const int vector = blockIdx.x * THREADS + threadIdx.x;
    await_previous_kernel();
    if (vector < VECTORS) {
        const auto input = [&](int i) -> const Input& {
            return args.records[args.path[i]];
        };
        push_inputs(*args.history, vector, false, args.path_length, input);
    }
}
