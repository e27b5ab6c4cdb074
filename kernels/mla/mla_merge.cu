// Merges what attention found in each split of the keys. A block takes a query, and a thread takes
// two of its values.
//
// Parameters: KV_LORA_RANK, HEAD_DIM, and those of mla_output.cuh.
#include "mla/mla_output.cuh"

struct Args {
    const u32* partials;          // FP16 [split][query][KV_LORA_RANK]
    const float2* softmax_stats;  // [split][query]: row_max and row_sum
    LatentOutput out;
    int splits;  // at most THREADS
    int padding;
};

constexpr int LOADS_IN_FLIGHT = 16;
static_assert(KV_LORA_RANK <= 2 * THREADS);
static_assert(THREADS % LOADS_IN_FLIGHT == 0);

extern "C" __global__ void __launch_bounds__(THREADS) mla_merge(const __grid_constant__ Args args) {
    __shared__ float scratch[2][WARP_SIZE];
    __shared__ float weights[THREADS];  // [split]; zero past the last
    await_previous_kernel();
    allow_next_kernel();

    // First a thread takes a split, and finds its row_sum relative to the maximum of all.
    float2 stats = make_float2(EMPTY_ROW_MAX, 0.f);
    if (threadIdx.x < args.splits) {
        stats = args.softmax_stats[threadIdx.x * gridDim.x + blockIdx.x];
    }
    const float row_max = block_max(stats.x, scratch[0]);
    const float weight = stats.y * fast_exp2(stats.x - row_max);
    weights[threadIdx.x] = weight;
    const float row_sum = block_sum(weight, scratch[1]);  // Its barrier also covers `weights`.
    if (threadIdx.x >= LATENT_PAIRS) {
        return;
    }

    float low = 0.f;
    float high = 0.f;
    for (int first = 0; first < args.splits; first += LOADS_IN_FLIGHT) {
        // A split of no weight has not written its partial result.
        u32 pairs[LOADS_IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const size_t query = (size_t)(first + i) * gridDim.x + blockIdx.x;
            pairs[i] =
                weights[first + i] > 0.f ? args.partials[query * LATENT_PAIRS + threadIdx.x] : 0;
        }
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            low += weights[first + i] * f16_to_f32(pairs[i]);
            high += weights[first + i] * f16_to_f32(pairs[i] >> 16);
        }
    }
    store_output(args.out, blockIdx.x, threadIdx.x, low / row_sum, high / row_sum);
}
