// Runs lists of copies within one piece of memory. A block takes a list, and runs it in order.
//
// Two ranges of a list either start at the same byte or are disjoint. So one thread makes every
// access to a given 16-byte chunk, and no barrier is needed.
#include "common.cuh"

// Its fields count bytes, in multiples of 16.
struct Copy {
    long long source;
    long long target;
    long long size;
};

struct Args {
    u8* memory;
    const Copy* copies;  // [blocks][list_length]
    long long list_length;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_in_order(const __grid_constant__ Args args) {
    await_previous_kernel();
    allow_next_kernel();
    for (int index = 0; index < args.list_length; index++) {
        const Copy copy = args.copies[blockIdx.x * args.list_length + index];
        const uint4* source = (const uint4*)(args.memory + copy.source);
        uint4* target = (uint4*)(args.memory + copy.target);
        for (int chunk = threadIdx.x; chunk < copy.size / 16; chunk += THREADS) {
            target[chunk] = source[chunk];
        }
    }
}
