// Copies a layer's missed experts from the host to their slots. Each block takes a part of every matrix.
#include "experts.cuh"

struct Args {
    Shelf shelf;
    int experts, bytes[3];
};

extern "C" __global__ void __launch_bounds__(THREADS) fetch(const __grid_constant__ Args a) {
    await_previous_kernel();
    for (int first = 0; first < a.experts; first += 32) {
        const int own = first + threadIdx.x % 32;
        for (u32 bits = __ballot_sync(ALL_LANES, own < a.experts && a.shelf.places[own].missed); bits; bits &= bits - 1)
            UNROLL for (int part = 0; part < 3; part++) {
                const int share = ceil_div(a.bytes[part], 512 * gridDim.x) * 512, begin = blockIdx.x * share;
                const Place& place = a.shelf.places[first + __ffs(bits) - 1];
                if (begin < a.bytes[part]) a.shelf.fetch(place, part, begin, min(begin + share, a.bytes[part]));
            }
    }
}
