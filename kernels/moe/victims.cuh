// Finds the slots in VRAM to evict. A victim's *key* sorts by the cost of losing its expert, then
// by its score, and then by its slot. So the least key is the one to evict.
#pragma once
#include "moe/experts.cuh"
#include "moe/least_keys.cuh"

constexpr int SLOT_BITS = 31;
// This bit marks an expert that has no copy in RAM, and would be worth one.
constexpr u64 COSTLY = 1ull << 63;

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

// Describes a slot in either tier.
struct SlotState {
    int slot;
    int holder;     // It is negative if the slot has no expert.
    u32 score;      // a sort key, or 0 if the slot has no expert
    bool has_copy;  // The other tier has its expert too.
};

// Calls `visit(SlotState)` for this thread's share of a tier's slots, but not for those of picks.
// `other_slot` is the field of a location that describes the other tier.
template <class Visit>
__forceinline__ void for_each_slot(const Cache& cache, const int* slot_to_expert, int num_slots,
                                   int ExpertLocation::* other_slot, const Picks& picks,
                                   Visit visit) {
    // A slot takes two loads in a row, so a thread must have several slots in flight.
    constexpr int SLOTS_IN_FLIGHT = 6;
    #pragma unroll 1
    for (int first = threadIdx.x; first < num_slots; first += SLOTS_IN_FLIGHT * THREADS) {
        int holders[SLOTS_IN_FLIGHT];
        float scores[SLOTS_IN_FLIGHT];
        int other_slots[SLOTS_IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < SLOTS_IN_FLIGHT; i++) {
            const int slot = first + i * THREADS;
            holders[i] = slot < num_slots ? slot_to_expert[slot] : -1;
        }
        #pragma unroll
        for (int i = 0; i < SLOTS_IN_FLIGHT; i++) {
            scores[i] = holders[i] < 0 ? 0.f : cache.scores[holders[i]];
            other_slots[i] = holders[i] < 0 ? -1 : cache.locations[holders[i]].*other_slot;
        }
        #pragma unroll
        for (int i = 0; i < SLOTS_IN_FLIGHT; i++) {
            const int slot = first + i * THREADS;
            if (slot < num_slots && !picks.has(holders[i])) {
                const u32 score = holders[i] < 0 ? 0 : sort_key(scores[i]);
                visit(SlotState{slot, holders[i], score, other_slots[i] >= 0});
            }
        }
    }
}

// Ranks the slots in VRAM, but for those of the picks.
struct VramVictims {
    const Cache& cache;
    const Picks& picks;
    int num_slots;
    u32 ram_score;  // An expert without a copy in RAM is costly if its score is above this.

    // Calls `visit(key)` for this thread's slots.
    template <class Visit>
    __forceinline__ void for_each_key(Visit visit) const {
        for_each_slot(cache, cache.slot_to_expert, num_slots, &ExpertLocation::host_slot, picks,
                      [&](SlotState state) {
                          const bool is_costly = !state.has_copy && state.score > ram_score;
                          visit(victim_key(state.score, state.slot) | (is_costly ? COSTLY : 0));
                      });
    }

    // The least keys among one thread's slots.
    struct Survey {
        u64 least = NO_KEY;
        u64 least_costly = NO_KEY;
    };

    __forceinline__ Survey survey() const {
        Survey own;
        for_each_key([&](u64 key) {
            own.least = lesser(own.least, key);
            own.least_costly = lesser(own.least_costly, key >= COSTLY ? key : NO_KEY);
        });
        return own;
    }

    // Returns the `count` least keys from `min_key` up, as `find_least` does.
    __forceinline__ const u64* find(int count, u64 own_least, u64 min_key = 0) const {
        return find_least(count, own_least, [&](auto visit) {
            for_each_key([&](u64 key) {
                if (key >= min_key) {
                    visit(key);
                }
            });
        });
    }
};
