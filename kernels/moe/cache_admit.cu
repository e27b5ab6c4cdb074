// Counts the uses of one layer's picks, and gives each miss the slot of the least used expert. One block.
// A thread takes an expert, and then a share of the slots. It only marks the misses; later kernels copy them.
#include "moe/experts.cuh"

using u64 = unsigned long long;

struct Args {
    const int* topk_ids;        // [rows][top_k]
    ExpertLocation* locations;  // [layer][num_experts]
    float* scores;              // [layer][num_experts]: log2 of the decaying use count
    int* slot_to_expert;        // [num_slots]: an index into `locations`
    int* counters;              // passes; then uses and misses, by layer
    int rows;
    int top_k;
    int layer;
    int num_experts;
    int num_slots;
    float half_life;            // of a use count, in passes
};

// Its score, then its number, so that the least key is the victim.
__forceinline__ u64 cheapest_own_slot(const Args& a, const int* wanted) {
    u64 best = ~0ull;
    _Pragma("unroll 4") for (int slot = threadIdx.x; slot < a.num_slots; slot += THREADS) {
        const u32 holder = a.slot_to_expert[slot], own = holder - a.layer * a.num_experts;
        const u64 key = (u64)sort_key(a.scores[holder]) << 32 | slot;
        if (key < best && !(own < a.num_experts && wanted[own])) best = key;
    }
    return best;
}

__forceinline__ u64 warp_least(u64 key) {
    UNROLL for (int i = 16; i > 0; i /= 2) {
        const u64 other = __shfl_xor_sync(FULL_MASK, key, i);
        key = other < key ? other : key;
    }
    return key;
}

extern "C" __global__ void __launch_bounds__(THREADS) cache_admit(const __grid_constant__ Args a) {
    static_assert(THREADS == 1024);
    __shared__ int wanted[THREADS];
    __shared__ u32 missing[32];
    __shared__ u64 least[2][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = a.layer * a.num_experts, own = first + threadIdx.x;
    wanted[threadIdx.x] = 0;
    __syncthreads();
    await_previous_kernel();
    allow_next_kernel();
    const bool real = threadIdx.x < a.num_experts, absent = real && a.locations[own].slot < 0;
    const float old = real ? a.scores[own] : 0.f;
    const int passes = a.counters[0] + (a.layer == 0);
    for (int i = threadIdx.x; i < a.rows * a.top_k; i += THREADS) atomicAdd(wanted + a.topk_ids[i], 1);
    __syncthreads();

    const bool picked = wanted[threadIdx.x], missed = picked && absent;
    if (picked) {
        const float gain = log2f((float)wanted[threadIdx.x] / a.rows) + passes / a.half_life;
        a.scores[own] = fmaxf(old, gain) + log2f(1.f + exp2f(-fabsf(old - gain)));
    }
    if (real) a.locations[own].missed = missed;
    const u32 picked_lanes = __ballot_sync(FULL_MASK, picked), missed_lanes = __ballot_sync(FULL_MASK, missed);
    if (lane == 0) missing[warp] = missed_lanes;
    if (lane == 0 && picked_lanes) atomicAdd(a.counters + 1 + 2 * a.layer, __popc(picked_lanes));
    const int misses = __syncthreads_count(missed);
    if (threadIdx.x == 0) a.counters[0] = passes, atomicAdd(a.counters + 2 + 2 * a.layer, misses);
    if (!misses) return;

    u64 best = cheapest_own_slot(a, wanted);
    for (int word = 0, turn = 0; turn < misses; word++)
        for (u32 bits = missing[word]; bits; bits &= bits - 1, turn++) {
            const u64 of_warp = warp_least(best);
            if (lane == 0) least[turn % 2][warp] = of_warp;
            __syncthreads();
            if (warp_least(least[turn % 2][lane]) != best) continue;
            const int slot = (int)best, expert = first + 32 * word + __ffs(bits) - 1;
            a.locations[a.slot_to_expert[slot]].slot = -1;
            a.slot_to_expert[slot] = expert, a.locations[expert].slot = slot;
            if (turn + 1 < misses) best = cheapest_own_slot(a, wanted);
        }
}
