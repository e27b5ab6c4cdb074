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

// Returns the key of the slot to reuse next, or NO_VICTIM. That is an empty one, or else the
// hottest spare duplicate, or else the coldest. It spares the picks. So many `spoken_for`
// duplicates do not count as spare. The whole block calls this.
__forceinline__ u64 ram_victim(const Cache& cache, const RamSlots& ram, const Picks& picks,
                               int spoken_for = 0) {
    __shared__ float scratch[WARPS];
    u64 coldest = NO_VICTIM;
    u64 hottest_duplicate = NO_VICTIM;
    float duplicates = 0.f;
    __syncthreads();  // Other threads may have just changed the slots.
    #pragma unroll 4
    for (int slot = threadIdx.x; slot < ram.num_slots; slot += THREADS) {
        const int holder = ram.slot_to_expert[slot];
        if (holder == RESERVED || picks.has(holder)) {
            continue;
        }
        const u32 score = holder < 0 ? 0 : sort_key(cache.scores[holder]);
        coldest = lesser(coldest, victim_key(score, slot));
        if (holder >= 0 && cache.locations[holder].slot_start >= 0) {
            hottest_duplicate = lesser(hottest_duplicate, victim_key(~score, slot));
            duplicates++;
        }
    }
    coldest = block_min(coldest);
    const int kept_duplicates = ram.min_duplicates + spoken_for;
    if (victim_score(coldest) == 0 || block_sum(duplicates, scratch) <= kept_duplicates) {
        return coldest;
    }
    return victim_key(0, victim_slot(block_min(hottest_duplicate)));
}

// Evicts the slot's expert, if it has one, and gives the slot to `holder`. One thread calls this.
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
__forceinline__ void plan_write_backs(const Cache& cache, int num_slots, const RamSlots& ram,
                                      const Picks& picks, u32 ram_score, u32 evicted_score,
                                      DiskNotes& notes) {
    int count = 0;
    for (; count < MAX_WRITE_BACKS; count++) {
        __syncthreads();  // Thread 0 has just changed the slots.
        const u64 coldest = block_min(thread_victim(cache, num_slots, picks, ram_score, COSTLY));
        if (victim_score(coldest) >= evicted_score) {  // That includes NO_VICTIM.
            break;
        }
        const u64 target = ram_victim(cache, ram, picks);
        if (victim_score(target) >= victim_score(coldest)) {
            break;
        }
        if (threadIdx.x == 0) {
            const int expert = cache.slot_to_expert[victim_slot(coldest)];
            take_ram_slot(cache, ram, victim_slot(target), RESERVED);
            cache.locations[expert].host_slot = victim_slot(target);
            notes.write_backs[count] = expert;
        }
    }

    __syncthreads();
    if (threadIdx.x == 0) {
        notes.num_write_backs = count;
        for (int i = 0; i < count; i++) {
            const int expert = notes.write_backs[i];
            ram.slot_to_expert[cache.locations[expert].host_slot] = expert;
        }
    }
}
