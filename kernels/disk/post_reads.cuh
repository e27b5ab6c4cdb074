// Asks the native reader for a layer's misses that are on disk, and for the next layer's guesses.
//
// A guess goes to a RESERVED slot in RAM. The next layer judges it: one that has landed joins the
// cache, one that is needed is hurried, and any other is dropped.
#pragma once
#include "disk/ram_cache.cuh"
#include "moe/thread_list.cuh"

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

// What a block collects before it posts. It lies in shared memory.
struct Posting {
    long long first_number;  // of the block's commands
    int num_verdicts;        // These are its first commands, on the last layer's guesses.
    u32 unused_guesses;      // a bit for each
};

// Writes the block's command of that index.
__forceinline__ void write_command(const DiskLink& link, const Posting& posting, int index,
                                   int kind, int ticket, int expert = 0, long long target = 0) {
    if (kind == READ_TO_RAM || kind == READ_TO_VRAM || kind == GUESS_TO_RAM) {
        link.queue->ended[ticket] = 0;
    }
    const long long number = posting.first_number + index;
    link.queue->commands[number % QUEUE_COMMANDS] = {target, expert, (short)ticket, (short)kind};
}

// Posts the block's first `count` commands. The whole block calls this.
__forceinline__ void post_commands(const DiskLink& link, const Posting& posting, int count) {
    __syncthreads();
    if (threadIdx.x == 0) {
        link.notes->posted = posting.first_number + count;
        link.notes->posted_ns = clock_ns();
        release_to_host(&link.queue->posted, posting.first_number + count);
    }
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
        write_command(link, posting, atomicAdd(&posting.num_verdicts, 1), HURRY, ticket);
    } else if (is_open) {
        guess.state = GUESS_DROPPED;
        write_command(link, posting, atomicAdd(&posting.num_verdicts, 1), DROP, ticket);
    }
    return has_ended && is_picked;
}

// Writes an urgent read for the expert of each thread that `is_on_disk`, as the commands from
// `first_index` on, and returns their number. Such an expert has a slot in VRAM, but no bytes in
// either cache. The whole block calls this.
__forceinline__ int write_urgent_reads(const Cache& cache, const DiskExperts& disk,
                                       const Picks& picks, const Posting& posting, int first_index,
                                       bool is_on_disk) {
    __shared__ ThreadList on_disk;
    const int count = on_disk.assign(is_on_disk);
    if (count == 0) {
        return 0;
    }
    const int slot =
        disk.reads_to_vram ? -1 : victim_slot(find_ram_victims(cache, disk.ram, picks, count));

    const int ticket = threadIdx.x;
    if (ticket < count) {
        const int expert = picks.first_expert + on_disk.members[ticket];
        const int index = first_index + ticket;
        ExpertLocation& location = cache.locations[expert];
        location.status = reading_status(ticket);
        if (disk.reads_to_vram) {
            const long long offset = location.slot_start * SLOT_ALIGNMENT;
            write_command(disk.link, posting, index, READ_TO_VRAM, ticket, expert, offset);
        } else {
            take_ram_slot(cache, disk.ram, slot, expert);
            location.host_slot = slot;
            const long long address = host_address(disk.ram, slot);
            write_command(disk.link, posting, index, READ_TO_RAM, ticket, expert, address);
        }
    }
    return count;
}

// Returns the i-th likeliest guess over all rows, as an expert in the next layer.
__forceinline__ int guessed_id(const DiskExperts& disk, int rows, int i) {
    return disk.guessed_ids[i % rows * disk.guesses_per_row + i / rows];
}

__forceinline__ int guessed_expert(const DiskExperts& disk, const Picks& picks, int rows, int i) {
    return picks.first_expert + picks.num_experts + guessed_id(disk, rows, i);
}

// Returns a bit for each of the guesses' tickets that is free.
__forceinline__ u32 free_guesses(const DiskExperts& disk, const Posting& posting) {
    return posting.unused_guesses & (u32)((1ull << disk.max_guesses) - 1);
}

// Lists the guesses whose experts neither cache has, without repeats, and returns how many of them
// get a ticket. The whole block calls this.
__forceinline__ int choose_guesses(const Cache& cache, const DiskExperts& disk, const Picks& picks,
                                   const Posting& posting, int rows, ThreadList& wanted) {
    __syncthreads();  // Other threads may have just changed the slots.
    bool is_wanted = false;
    if (threadIdx.x < rows * disk.guesses_per_row) {
        const int expert = guessed_expert(disk, picks, rows, threadIdx.x);
        const ExpertLocation& location = cache.locations[expert];
        is_wanted = location.slot_start < 0 && location.host_slot < 0;
        for (int earlier = 0; earlier < threadIdx.x && is_wanted; earlier++) {
            is_wanted = guessed_expert(disk, picks, rows, earlier) != expert;
        }
    }
    return min(wanted.assign(is_wanted), __popc(free_guesses(disk, posting)));
}

// Writes the reads of the first `count` wanted guesses, as the commands from `first_index` on. The
// whole block calls this.
__forceinline__ void write_guesses(const Cache& cache, const DiskExperts& disk, const Picks& picks,
                                   const Posting& posting, int first_index, int rows,
                                   const ThreadList& wanted, int count) {
    const int slot = victim_slot(find_ram_victims(cache, disk.next_ram, picks, count));
    if (threadIdx.x >= count) {
        return;
    }
    u32 unused = free_guesses(disk, posting);
    for (int earlier = 0; earlier < threadIdx.x; earlier++) {
        unused &= unused - 1;
    }
    const int index = __ffs(unused) - 1;
    const int expert = guessed_expert(disk, picks, rows, wanted.members[threadIdx.x]);
    take_ram_slot(cache, disk.next_ram, slot, RESERVED);
    int* holder = disk.next_ram.slot_to_expert + slot;
    disk.link.notes->guesses[index] = {holder, slot, expert, GUESS_OPEN};
    write_command(disk.link, posting, first_index + threadIdx.x, GUESS_TO_RAM,
                  MAX_URGENT_READS + index, expert, host_address(disk.next_ram, slot));
}

// Posts the verdicts, a read for the expert of each thread that `is_on_disk`, and the guesses. If
// the layer `awaits_reads`, those start while the guesses find their slots. The whole block calls
// this.
__forceinline__ void post_reads(const Cache& cache, const DiskExperts& disk, const Picks& picks,
                                const Posting& posting, int rows, bool is_on_disk,
                                bool awaits_reads) {
    __shared__ ThreadList wanted;
    int num_commands = posting.num_verdicts;
    num_commands += write_urgent_reads(cache, disk, picks, posting, num_commands, is_on_disk);
    const int num_guesses =
        disk.guesses_per_row == 0 ? 0 : choose_guesses(cache, disk, picks, posting, rows, wanted);

    if (awaits_reads && num_guesses > 0) {
        if (threadIdx.x == 0) {
            write_command(disk.link, posting, num_commands, MORE_FOLLOW, 0);
        }
        num_commands++;
        post_commands(disk.link, posting, num_commands);
    }
    if (num_guesses > 0) {
        write_guesses(cache, disk, picks, posting, num_commands, rows, wanted, num_guesses);
        num_commands += num_guesses;
    }
    if (num_commands > 0) {
        post_commands(disk.link, posting, num_commands);
    }
}
