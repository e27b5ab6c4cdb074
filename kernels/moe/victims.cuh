// Finds the slots in VRAM to evict. A victim's *key* sorts by the cost of losing its expert, then
// by its score, and then by its slot. So the least key is the one to evict.
#pragma once
#include "moe/experts.cuh"

using u64 = unsigned long long;

constexpr int SLOT_BITS = 31;
// This bit marks an expert that has no copy in RAM, and would be worth one.
constexpr u64 COSTLY = 1ull << 63;
constexpr u64 NO_VICTIM = ~0ull;

// The cache's state. Expert ids count across all layers, and the slots are those of one size.
struct Cache {
    ExpertLocation* locations;  // [expert]
    float* scores;              // [expert]: log2 of the decaying use count
    int* slot_to_expert;        // [slot], with -1 for an empty one
    const int* slot_starts;     // [slot], as in ExpertLocation
    const int* num_slots;       // above the floor. An argument would be frozen in a CUDA graph.
};

// Says which experts the current layer needs.
struct Picks {
    const int* uses;  // [expert in the layer]: how many rows chose it
    int first_expert;
    int num_experts;

    __forceinline__ bool has(int expert) const {
        const u32 in_layer = expert - first_expert;  // Earlier layers wrap around.
        return in_layer < num_experts && uses[in_layer] != 0;
    }
};

// `score` is a sort key, or 0 for a slot that is worth nothing.
__forceinline__ u64 victim_key(u32 score, int slot) {
    return ((u64)score << SLOT_BITS) | slot;
}

__forceinline__ u32 victim_score(u64 key) {
    return (u32)(key >> SLOT_BITS);
}

__forceinline__ int victim_slot(u64 key) {
    return (int)(key & ((1u << SLOT_BITS) - 1));
}

__forceinline__ u64 lesser(u64 a, u64 b) {
    return a < b ? a : b;
}

__forceinline__ u64 warp_min(u64 key) {
    #pragma unroll
    for (int offset = WARP_SIZE / 2; offset > 0; offset /= 2) {
        key = lesser(key, __shfl_xor_sync(FULL_MASK, key, offset));
    }
    return key;
}

// Returns the block's least key to every thread. The whole block calls this.
__forceinline__ u64 block_min(u64 key) {
    static_assert(WARPS == WARP_SIZE);
    __shared__ u64 warp_keys[WARPS];
    key = warp_min(key);
    __syncthreads();  // Others may still be reading the last call's keys.
    if (threadIdx.x % WARP_SIZE == 0) {
        warp_keys[threadIdx.x / WARP_SIZE] = key;
    }
    __syncthreads();
    return warp_min(warp_keys[threadIdx.x % WARP_SIZE]);
}

// Returns the least key, from `min_key` up, among this thread's slots. It spares the picks. An
// expert without a copy in RAM is costly if its score is above `ram_score`.
__forceinline__ u64 thread_victim(const Cache& cache, int num_slots, const Picks& picks,
                                  u32 ram_score, u64 min_key = 0) {
    u64 victim = NO_VICTIM;
    #pragma unroll 4
    for (int slot = threadIdx.x; slot < num_slots; slot += THREADS) {
        const int holder = cache.slot_to_expert[slot];
        const bool is_empty = holder < 0;
        const u32 score = is_empty ? 0 : sort_key(cache.scores[holder]);
        const bool lacks_copy = !is_empty && cache.locations[holder].host_slot < 0;
        const u64 key = victim_key(score, slot) | (lacks_copy && score > ram_score ? COSTLY : 0);
        if (key >= min_key && !picks.has(holder)) {
            victim = lesser(victim, key);
        }
    }
    return victim;
}
