// Copies a layer's missed experts from the host to their slots. Each block takes a part of every matrix.
#include "moe/experts.cuh"

struct Args {
    ExpertTable table;
    int num_experts;
    int matrix_bytes[3];  // of gate, up and down
};

extern "C" __global__ void __launch_bounds__(THREADS) fetch(const __grid_constant__ Args a) {
    await_previous_kernel();
    for (int first = 0; first < a.num_experts; first += 32) {
        const int own = first + threadIdx.x % 32;
        for (u32 bits = __ballot_sync(FULL_MASK, own < a.num_experts && a.table.locations[own].missed); bits; bits &= bits - 1)
            UNROLL for (int part = 0; part < 3; part++) {
                const int share = ceil_div(a.matrix_bytes[part], 512 * gridDim.x) * 512, begin = blockIdx.x * share;
                const ExpertLocation& place = a.table.locations[first + __ffs(bits) - 1];
                if (begin < a.matrix_bytes[part]) fetch_bytes(a.table, place, part, begin, min(begin + share, a.matrix_bytes[part]));
            }
    }
}
