// Asks the native reader for a layer's misses that are on disk, and for the next layer's guesses.
//
// A guess goes to a RESERVED slot in RAM. The next layer judges it: one that has landed joins the
// cache, one that is needed is hurried, and any other is dropped.
#pragma once
#include "disk/ram_cache.cuh"

// Describes the disk tier for one layer.
struct DiskExperts {
    DiskLink link;
    RamSlots ram;
    RamSlots next_ram;       // of the next layer's size
    const int* guessed_ids;  // [row][guesses_per_row]: what the next layer is likely to pick
    int guesses_per_row;     // It may be 0.
    int max_guesses;         // that may hold slots at once
    int reads_to_vram;       // Urgent reads go straight to the expert's slot in VRAM.
    int padding;
};

// What a block collects before it posts. It lies in shared memory, and starts as zeros.
struct Posting {
    int num_commands;
    u32 unused_guesses;  // a bit for each
};

__forceinline__ void write_command(const DiskLink& link, Posting& posting, int kind, int ticket,
                                   int expert = 0, long long target = 0) {
    if (kind != HURRY && kind != DROP) {
        link.queue->ended[ticket] = 0;
    }
    const long long number = link.notes->posted + atomicAdd(&posting.num_commands, 1);
    link.queue->commands[number % QUEUE_COMMANDS] = {target, expert, (short)ticket, (short)kind};
}

__forceinline__ long long host_address(const RamSlots& ram, int slot) {
    return (long long)(ram.host_slots + slot * ram.slot_bytes);
}

// Judges the guess of this thread's number. Returns whether it has landed and is picked. If it is
// picked and still open, its ticket goes to `tickets`, by expert in the layer.
__forceinline__ bool judge_guess(const Cache& cache, const DiskLink& link, const Picks& picks,
                                 Posting& posting, int* tickets) {
    Guess& guess = link.notes->guesses[threadIdx.x];
    const int ticket = MAX_URGENT_READS + threadIdx.x;
    const bool is_open = guess.state == GUESS_OPEN;
    const bool is_picked = is_open && picks.has(guess.expert);
    // The last layer has waited for those that it hurried.
    const bool has_ended = guess.state == GUESS_UNUSED || guess.state == GUESS_HURRIED ||
                           acquire_from_host(&link.queue->ended[ticket]);

    if (is_open && (has_ended || is_picked)) {
        *guess.holder = guess.expert;
        cache.locations[guess.expert].host_slot = guess.host_slot;
    }
    if (has_ended) {
        if (guess.state == GUESS_DROPPED) {
            *guess.holder = -1;
        }
        guess.state = GUESS_UNUSED;
        atomicAdd(&posting.unused_guesses, 1u << threadIdx.x);
    } else if (is_picked) {
        guess.state = GUESS_HURRIED;
        tickets[guess.expert - picks.first_expert] = ticket;
        write_command(link, posting, HURRY, ticket);
    } else if (is_open) {
        guess.state = GUESS_DROPPED;
        write_command(link, posting, DROP, ticket);
    }
    return has_ended && is_picked;
}

// Writes the urgent read of a pick that has a slot in VRAM, but no bytes in either cache. The whole
// block calls this.
__forceinline__ void write_urgent_read(const Cache& cache, const DiskExperts& disk,
                                       const Picks& picks, Posting& posting, int expert,
                                       int ticket) {
    const int slot = disk.reads_to_vram ? -1 : victim_slot(ram_victim(cache, disk.ram, picks));
    if (threadIdx.x != 0) {
        return;
    }
    ExpertLocation& location = cache.locations[expert];
    location.status = reading_status(ticket);
    if (disk.reads_to_vram) {
        const long long offset = location.slot_start * SLOT_ALIGNMENT;
        write_command(disk.link, posting, READ_TO_VRAM, ticket, expert, offset);
        return;
    }
    take_ram_slot(cache, disk.ram, slot, expert);
    location.host_slot = slot;
    write_command(disk.link, posting, READ_TO_RAM, ticket, expert, host_address(disk.ram, slot));
}

// Returns the i-th likeliest guess over all rows, as an expert in the next layer.
__forceinline__ int guessed_id(const DiskExperts& disk, int rows, int i) {
    return disk.guessed_ids[i % rows * disk.guesses_per_row + i / rows];
}

// Writes the reads of the guessed experts that neither cache has, for as long as there are tickets.
// The whole block calls this.
__forceinline__ void write_guesses(const Cache& cache, const DiskExperts& disk, const Picks& picks,
                                   Posting& posting, int rows) {
    __shared__ int wanted[THREADS];  // [guess]: an expert, or -1
    const int num_guessed = rows * disk.guesses_per_row;
    __syncthreads();  // Other threads may have just changed the slots.
    if (threadIdx.x < num_guessed) {
        const int id = guessed_id(disk, rows, threadIdx.x);
        const int expert = picks.first_expert + picks.num_experts + id;
        const ExpertLocation& location = cache.locations[expert];
        bool is_wanted = location.slot_start < 0 && location.host_slot < 0;
        for (int earlier = 0; earlier < threadIdx.x && is_wanted; earlier++) {
            is_wanted = guessed_id(disk, rows, earlier) != id;
        }
        wanted[threadIdx.x] = is_wanted ? expert : -1;
    }
    __syncthreads();

    u32 unused = posting.unused_guesses & (u32)((1ull << disk.max_guesses) - 1);
    for (int i = 0; i < num_guessed && unused != 0; i++) {
        if (wanted[i] < 0) {
            continue;
        }
        const int slot = victim_slot(ram_victim(cache, disk.next_ram, picks));
        const int index = __ffs(unused) - 1;
        unused &= unused - 1;
        if (threadIdx.x == 0) {
            take_ram_slot(cache, disk.next_ram, slot, RESERVED);
            int* holder = disk.next_ram.slot_to_expert + slot;
            disk.link.notes->guesses[index] = {holder, slot, wanted[i], GUESS_OPEN};
            write_command(disk.link, posting, GUESS_TO_RAM, MAX_URGENT_READS + index, wanted[i],
                          host_address(disk.next_ram, slot));
        }
    }
}

// Posts the commands that the block has written. The whole block calls this, once.
__forceinline__ void post_commands(const DiskLink& link, const Posting& posting) {
    __syncthreads();
    if (threadIdx.x == 0 && posting.num_commands != 0) {
        link.notes->posted += posting.num_commands;
        link.notes->posted_ns = clock_ns();
        release_to_host(&link.queue->posted, link.notes->posted);
    }
}
