// Merges what latent_attention found in each split of the keys. A block takes a query; a thread, two of its values.
//
// Parameters: LATENT, HEAD_SIZE.
#include "latent.cuh"

struct Args {
    const u32* means;      // halves: [split][query][LATENT]
    const float2* totals;  // [split][query]: the peak score and the weight
    u32* out;              // halves: [query][LATENT]
    int splits, unused;    // at most THREADS
};

constexpr int AT_ONCE = 16;
static_assert(LATENT <= 2 * THREADS && THREADS % AT_ONCE == 0);

extern "C" __global__ void __launch_bounds__(THREADS) latent_merge(const __grid_constant__ Args a) {
    __shared__ float scratch[2][32], shares[THREADS];
    await_previous_kernel();
    admit_next_kernel();
    const float2 own = threadIdx.x < a.splits ? a.totals[threadIdx.x * gridDim.x + blockIdx.x] : make_float2(NO_PEAK, 0.f);
    const float share = own.y * fast_exp2(own.x - block_max(own.x, scratch[0]));
    shares[threadIdx.x] = share;
    const float total = block_sum(share, scratch[1]);
    if (threadIdx.x >= LATENT / 2) return;

    float x = 0.f, y = 0.f;
    for (int first = 0; first < a.splits; first += AT_ONCE) {
        u32 pairs[AT_ONCE];  // read first, so that the loads overlap
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const size_t query = (size_t)(first + i) * gridDim.x + blockIdx.x;
            pairs[i] = shares[first + i] > 0.f ? a.means[query * (LATENT / 2) + threadIdx.x] : 0;
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            x += shares[first + i] * half_to_float(pairs[i]), y += shares[first + i] * half_to_float(pairs[i] >> 16);
    }
    a.out[(size_t)blockIdx.x * (LATENT / 2) + threadIdx.x] = pack_halves(x / total, y / total);
}
