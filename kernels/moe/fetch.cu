// Copies a layer's missed experts from the host to their slots. Each block takes a part of every
// matrix.
#include "moe/experts.cuh"

struct Args {
    ExpertTable table;
    int num_experts;
    int matrix_bytes[3];  // of gate, up and down
};

constexpr int WARP_BYTES = 16 * WARP_SIZE;

extern "C" __global__ void __launch_bounds__(THREADS) fetch(const __grid_constant__ Args args) {
    await_previous_kernel();
    // Every warp finds the same misses, among 32 experts at a time.
    for (int first = 0; first < args.num_experts; first += WARP_SIZE) {
        const int expert = first + threadIdx.x % WARP_SIZE;
        const bool missed = expert < args.num_experts && args.table.locations[expert].missed;
        for (u32 misses = __ballot_sync(FULL_MASK, missed); misses != 0; misses &= misses - 1) {
            #pragma unroll
            for (int which = MATRIX_GATE; which <= MATRIX_DOWN; which++) {
                const int bytes = args.matrix_bytes[which];
                const int block_bytes = ceil_div(bytes, WARP_BYTES * gridDim.x) * WARP_BYTES;
                const int begin = blockIdx.x * block_bytes;
                const ExpertLocation& location = args.table.locations[first + __ffs(misses) - 1];
                if (begin < bytes) {
                    fetch_bytes(args.table, location, which, begin,
                                min(begin + block_bytes, bytes));
                }
            }
        }
    }
}
