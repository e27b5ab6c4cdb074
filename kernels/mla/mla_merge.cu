// Merges what mla_attention found in each split of the keys. A block takes a query; a thread, two of its values.
//
// Parameters: KV_LORA_RANK, HEAD_DIM.
#include "mla/mla.cuh"

struct Args {
    const u32* partials;          // FP16 [split][query][KV_LORA_RANK]
    const float2* softmax_stats;  // [split][query]: row_max and row_sum
    u32* out;                     // FP16 [query][KV_LORA_RANK]
    int splits;                   // at most THREADS
    int padding;
};

constexpr int AT_ONCE = 16;
static_assert(KV_LORA_RANK <= 2 * THREADS && THREADS % AT_ONCE == 0);

extern "C" __global__ void __launch_bounds__(THREADS) mla_merge(const __grid_constant__ Args a) {
    __shared__ float scratch[2][32], shares[THREADS];
    await_previous_kernel();
    allow_next_kernel();
    const float2 own = threadIdx.x < a.splits ? a.softmax_stats[threadIdx.x * gridDim.x + blockIdx.x] : make_float2(NO_PEAK, 0.f);
    const float share = own.y * fast_exp2(own.x - block_max(own.x, scratch[0]));
    shares[threadIdx.x] = share;
    const float total = block_sum(share, scratch[1]);
    if (threadIdx.x >= KV_LORA_RANK / 2) return;

    float x = 0.f, y = 0.f;
    for (int first = 0; first < a.splits; first += AT_ONCE) {
        u32 pairs[AT_ONCE];  // read first, so that the loads overlap
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const size_t query = (size_t)(first + i) * gridDim.x + blockIdx.x;
            pairs[i] = shares[first + i] > 0.f ? a.partials[query * (KV_LORA_RANK / 2) + threadIdx.x] : 0;
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            x += shares[first + i] * f16_to_f32(pairs[i]), y += shares[first + i] * f16_to_f32(pairs[i] >> 16);
    }
    a.out[(size_t)blockIdx.x * (KV_LORA_RANK / 2) + threadIdx.x] = pack_f16x2(x / total, y / total);
}
