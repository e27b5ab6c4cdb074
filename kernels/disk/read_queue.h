// The read queue is pinned memory through which kernels ask the native reader for experts that are
// on disk. Both NVRTC and the C compiler read this file.
//
// A read has a *ticket*, which the GPU chooses, and goes through these steps:
//
// 1. A kernel stores 0 in `ended[ticket]`, writes a command, and then raises `posted`.
// 2. The reader takes the commands in their order, and reads the expert into the target.
// 3. Once nothing writes to the target any more, the reader stores 1 in `ended[ticket]`.
//
// Until then the GPU gives neither the ticket nor the target to another read. Every read ends, even
// one that fails: the reader then keeps the error, and the host discards the pass.
//
// A read is *urgent* if the current layer needs its expert, and a *guess* if the next layer may.
// The GPU posts nothing while an urgent read is open, unless its last command was MORE_FOLLOW.
//
// A kernel that has waited too long for an urgent read stores 1 in `stalled`, and exits. The stream
// then waits, with no kernel running, until the reader stores 0 there. The reader does so whenever
// it finds `stalled` set, has then taken all commands, and has no urgent read open.
#pragma once

enum {
    MAX_URGENT_READS = 512,  // These have the first tickets.
    MAX_GUESSES = 32,        // These have the rest, which they keep if they become urgent.
    NUM_TICKETS = MAX_URGENT_READS + MAX_GUESSES,
    // The ring cannot overflow: an urgent read has one command in it, and a guess's ticket three.
    // A MORE_FOLLOW adds at most one to those.
    QUEUE_COMMANDS = 1024,
};

// The values of `ReadCommand::kind`. HURRY and DROP have only a ticket, and do nothing if its read
// has ended. A guess gets at most one of the two.
enum {
    READ_TO_RAM,   // Starts an urgent read. The target is a host address.
    READ_TO_VRAM,  // Starts an urgent read. The target is an offset in the VRAM pool.
    GUESS_TO_RAM,  // Starts a read that gives way to urgent ones. The target is a host address.
    HURRY,         // Makes a guess urgent.
    DROP,          // Ends a guess as soon as its pieces in flight have. Its bytes are rubbish.
    MORE_FOLLOW,   // Says that the kernel is about to post again. It has only a kind.
};

struct ReadCommand {
    long long target;  // the start of a slot
    int expert;        // counted across all layers
    short ticket;
    short kind;
};

// It starts as zeros. Words with different writers lie 128 bytes apart, as the CPU fetches cache
// lines in pairs.
struct ReadQueue {
    long long posted;  // Command i is at i % QUEUE_COMMANDS.
    long long padding_after_posted[15];
    long long stalled;
    long long padding_after_stalled[15];
    long long ended[NUM_TICKETS];
    struct ReadCommand commands[QUEUE_COMMANDS];
};
