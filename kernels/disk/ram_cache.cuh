// Runs the cache of experts in RAM, for a model that has some on disk.
//
// RAM holds what VRAM lacks, and a few *duplicates* of experts that are in VRAM. Those are the ones
// that VRAM evicts first, so an eviction waits for no copy. If that spares a colder expert, it is
// *written back* to RAM beside the layer's fetches, and goes the next time.
#pragma once
#include "disk/disk_link.cuh"
#include "moe/victims.cuh"

constexpr int RESERVED = -2;  // It holds a slot whose bytes are not there yet.

// The slots in RAM of one size.
struct RamSlots {
    int* slot_to_expert;   // [slot]: an expert, -1 if the slot is empty, or RESERVED
    const u8* host_slots;  // as the host addresses them
    long long slot_bytes;
    int num_slots;
    int min_duplicates;  // Only those beyond so many are worth nothing.
};

// Ranks the slots in RAM, but for those of the picks. The *worthless* ones come first: the empty
// slots, and then the spare duplicates from the hottest down. The others follow from the coldest
// up.
//
// The whole block makes it and calls its methods. It holds until a slot of either tier changes.
struct RamVictims {
    const Cache& cache;
    const RamSlots& ram;
    const Picks& picks;
    u64 own_coldest = NO_KEY;  // among this thread's slots
    u64 own_least_spare = NO_KEY;
    int num_empty;
    int num_duplicates;

    __forceinline__ RamVictims(const Cache& cache, const RamSlots& ram, const Picks& picks)
        : cache(cache), ram(ram), picks(picks) {
        __shared__ int empty_total;
        __shared__ int duplicate_total;
        __syncthreads();  // Other threads may have just changed the slots, or read the totals.
        if (threadIdx.x == 0) {
            empty_total = 0;
            duplicate_total = 0;
        }
        int own_empty = 0;
        int own_duplicates = 0;
        for_each([&](SlotState state) {
            own_coldest = lesser(own_coldest, victim_key(state.score, state.slot));
            own_least_spare = lesser(own_least_spare, spare_key(state));
            own_empty += state.holder < 0 ? 1 : 0;
            own_duplicates += state.has_copy ? 1 : 0;
        });
        __syncthreads();
        if (own_empty + own_duplicates != 0) {
            atomicAdd(&empty_total, own_empty);
            atomicAdd(&duplicate_total, own_duplicates);
        }
        __syncthreads();
        num_empty = empty_total;
        num_duplicates = duplicate_total;
    }

    // Returns what the first victim is worth, if so many more duplicates do not count as spare.
    __forceinline__ u32 least_score(int spoken_for) const {
        return count_worthless(spoken_for) > 0 ? 0 : victim_score(block_min(own_coldest));
    }

    // Returns the key of the i-th victim to each thread i below `count`, or NO_KEY if there are too
    // few. A worthless slot has the score 0. Any thread may change the slots afterwards.
    __forceinline__ u64 find(int count) const {
        const int num_worthless = min(count_worthless(0), count);
        u64 victim = NO_KEY;
        u64 end_of_taken = 0;  // The spare keys below this are those of victims.
        if (num_worthless > 0) {
            const u64* keys = find_least(num_worthless, own_least_spare, [&](auto visit) {
                for_each([&](SlotState state) {
                    if (spare_key(state) != NO_KEY) {
                        visit(spare_key(state));
                    }
                });
            });
            end_of_taken = keys[num_worthless - 1] + 1;
            if (threadIdx.x < num_worthless) {
                victim = victim_key(0, victim_slot(keys[threadIdx.x]));
            }
        }
        if (num_worthless == count) {
            return victim;
        }

        const auto for_each_other = [&](auto visit) {
            for_each([&](SlotState state) {
                if (spare_key(state) >= end_of_taken) {
                    visit(victim_key(state.score, state.slot));
                }
            });
        };
        u64 own_least = own_coldest;
        if (own_least_spare < end_of_taken) {  // This thread's coldest slot may be taken.
            own_least = NO_KEY;
            for_each_other([&](u64 key) { own_least = lesser(own_least, key); });
        }
        const u64* keys = find_least(count - num_worthless, own_least, for_each_other);
        const bool takes_other = threadIdx.x >= num_worthless && threadIdx.x < count;
        return takes_other ? keys[threadIdx.x - num_worthless] : victim;
    }

    __forceinline__ int count_worthless(int spoken_for) const {
        return num_empty + max(num_duplicates - ram.min_duplicates - spoken_for, 0);
    }

    // Returns a key that orders the empty slots and the duplicates, and NO_KEY for any other slot.
    static __forceinline__ u64 spare_key(SlotState state) {
        if (state.holder < 0) {
            return victim_key(0, state.slot);
        }
        return state.has_copy ? victim_key(~state.score, state.slot) : NO_KEY;
    }

    template <class Visit>
    __forceinline__ void for_each(Visit visit) const {
        for_each_slot(cache, ram.slot_to_expert, ram.num_slots, &ExpertLocation::slot_start, picks,
                      [&](SlotState state) {
                          if (state.holder != RESERVED) {
                              visit(state);
                          }
                      });
    }
};

// Is `RamVictims::find`, for the slots as they are now. A layer calls it up to three times, so one
// copy of its code saves misses in the instruction cache.
inline __attribute__((noinline)) u64 find_ram_victims(Cache cache, RamSlots ram, Picks picks,
                                                      int count) {
    return RamVictims(cache, ram, picks).find(count);
}

// Evicts the slot's expert, if it has one, and gives the slot to `holder`.
__forceinline__ void take_ram_slot(const Cache& cache, const RamSlots& ram, int slot, int holder) {
    const int evicted = ram.slot_to_expert[slot];
    if (evicted >= 0) {
        cache.locations[evicted].host_slot = -1;
    }
    ram.slot_to_expert[slot] = holder;
}

// Gives slots in RAM to the costly experts that are colder than `evicted_score`, which is
// that of the hottest expert that VRAM has just lost. The whole block calls this, and takes no slot
// in RAM afterwards.
__forceinline__ void plan_write_backs(const VramVictims& vram, const RamSlots& ram,
                                      u32 evicted_score, DiskNotes& notes) {
    const Cache& cache = vram.cache;
    __syncthreads();  // Other threads may have just changed the slots.
    const u64* costly = vram.find(MAX_WRITE_BACKS, vram.survey().least_costly, COSTLY);
    const u64 source = threadIdx.x < MAX_WRITE_BACKS ? costly[threadIdx.x] : NO_KEY;
    const bool is_colder = victim_score(source) < evicted_score;  // That excludes NO_KEY.
    const int num_colder = __syncthreads_count(is_colder);
    if (num_colder == 0) {
        return;
    }

    // Thread i pairs the i-th coldest with the i-th victim. The first pair that gains nothing ends
    // the list.
    const u64 target = find_ram_victims(cache, ram, vram.picks, num_colder);
    const bool gains = is_colder && victim_score(target) < victim_score(source);
    if (threadIdx.x >= WARP_SIZE) {
        return;
    }
    const int count = __ffs(__ballot_sync(FULL_MASK, !gains)) - 1;
    if (threadIdx.x < count) {
        const int expert = cache.slot_to_expert[victim_slot(source)];
        take_ram_slot(cache, ram, victim_slot(target), expert);
        cache.locations[expert].host_slot = victim_slot(target);
        notes.write_backs[threadIdx.x] = expert;
    }
    if (threadIdx.x == 0) {
        notes.num_write_backs = count;
    }
}
