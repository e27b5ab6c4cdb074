// The GPU's side of the read queue: its notes on the reads, and its wait for one.
#pragma once
#include "disk/read_queue.h"
#include "moe/experts.cuh"

constexpr int MAX_WRITE_BACKS = 4;  // in a layer

// The values of `Guess::state`.
enum { GUESS_UNUSED, GUESS_OPEN, GUESS_HURRIED, GUESS_DROPPED };

struct Guess {
    int* holder;  // its slot's entry in `RamSlots::slot_to_expert`
    int host_slot;
    int expert;
    int state;
    int padding;
};

// The GPU's own notes, in VRAM. They start as zeros, together with the queue.
struct DiskNotes {
    long long posted;  // as in the queue
    Guess guesses[MAX_GUESSES];

    // The other fields describe the current layer.
    long long posted_ns;
    int has_stalled;  // A block has stopped waiting, and left its rows to a second launch.
    int num_write_backs;
    int write_backs[MAX_WRITE_BACKS];  // These experts have yet to be copied from VRAM to RAM.
};

// The pointers are null in a pass that reads no disk.
struct DiskLink {
    ReadQueue* queue;
    DiskNotes* notes;
    long long patience_ns;  // the longest that a kernel waits for a layer's reads
};

// Waits until a read has ended, and returns true. If that takes too long, it makes the stream wait
// instead, and returns false. The whole block calls this.
__forceinline__ bool await_read(const DiskLink& link, int ticket) {
    constexpr u32 POLL_NS = 1000;
    bool has_ended = false;
    if (threadIdx.x == 0) {
        const long long deadline_ns = link.notes->posted_ns + link.patience_ns;
        has_ended = acquire_from_host(&link.queue->ended[ticket]);
        while (!has_ended && clock_ns() < deadline_ns) {
            sleep_ns(POLL_NS);
            has_ended = acquire_from_host(&link.queue->ended[ticket]);
        }
        if (!has_ended) {
            link.notes->has_stalled = 1;
            release_to_host(&link.queue->stalled, 1);
        }
    }
    return __syncthreads_count(has_ended) != 0;
}
