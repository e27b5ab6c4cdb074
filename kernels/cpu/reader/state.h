// The state of a reader. Its one lock guards all that changes, except where a comment says
// otherwise. No thread holds that lock while it reads a file.
#pragma once
#include <pthread.h>
#include <stdint.h>
#include <sys/queue.h>

#include "cpu/reader/reader.h"
#include "cpu/threads.h"
#include "cpu/workers/shared_words.h"

enum {
    // The threads of a group sleep on one futex, each with a bit of its own. So one system call
    // wakes just those that have been given a piece.
    GROUP_THREADS = 32,
    MAX_GROUPS = MAX_READING_THREADS / GROUP_THREADS,
};

// Counts things that are open, and the time during which any was.
struct BusyClock {
    int num_open;
    long long opened_ns;
    long long total_ns;
};

struct Read {
    TAILQ_ENTRY(Read) link;  // It is in a backlog for as long as it has unstarted bytes.
    bool is_open;
    bool is_urgent;
    int route;
    long long target;
    const struct Extent* extent;  // The next piece is cut from this,
    long long extent_offset;      // at this offset.
    long long unstarted_bytes;
    int pieces_in_flight;
};

// Holds the reads that have pieces to start, in the order in which they were posted.
struct Backlog {
    TAILQ_HEAD(, Read) reads;
    long long nbytes;
};

struct Drive {
    bool is_working;
    int depth;
    long long piece_bytes;
    int pieces_in_flight;
    long long bytes_in_flight;
    struct BusyClock urgent_pieces;
    long long bytes_while_urgent;
};

struct Piece {
    struct Read* read;
    struct Extent span;  // Its slot offset includes the read's target.
    int route;
    bool is_urgent;
    int drive;
    struct Stamp trusted_stamp;  // as it was when the piece began
};

// A thread with `has_piece` set owns its piece, and looks at both without the lock.
struct ReadingThread {
    _Alignas(SHARING_BYTES) bool has_piece;
    struct Piece piece;
    struct Reader* reader;
    int index;
    pthread_t handle;
};

// Names the threads to wake once the lock is released.
struct Wakeups {
    uint32_t bits[MAX_GROUPS];
};

struct Reader {
    struct ReaderSetup setup;

    // Only the thread that starts and stops the reader uses these.
    pid_t process;
    pthread_t poller;
    bool has_poller;
    int num_started;

    // These are also read without the lock.
    _Alignas(SHARING_BYTES) bool is_in_pass;
    bool is_stopping;
    long long num_taken;                                       // commands
    _Alignas(SHARING_BYTES) uint32_t wake_counts[MAX_GROUPS];  // the groups' futexes

    _Alignas(SHARING_BYTES) pthread_mutex_t lock;
    bool expects_more;  // The last command was MORE_FOLLOW.
    pthread_cond_t poller_needed;
    pthread_cond_t all_ended;
    bool has_failed;
    long long bytes_read;
    struct BusyClock open_reads;
    struct BusyClock urgent_reads;
    struct Backlog urgent_backlog;
    struct Backlog guess_backlog;
    struct Read reads[NUM_TICKETS];

    int num_idle;
    int idle_threads[MAX_READING_THREADS];  // a stack, so that the warmest thread goes next
    struct ReadingThread threads[MAX_READING_THREADS];
    struct Drive drives[];
};

static inline bool load_flag(const bool* flag) {
    return __atomic_load_n(flag, __ATOMIC_SEQ_CST);
}

static inline void store_flag(bool* flag, bool value) {
    __atomic_store_n(flag, value, __ATOMIC_SEQ_CST);
}

static inline void store_word(long long* word, long long value) {
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

static inline long long busy_ns(const struct BusyClock* clock) {
    return clock->total_ns + (clock->num_open ? monotonic_ns() - clock->opened_ns : 0);
}

static inline void count_opened(struct BusyClock* clock) {
    if (clock->num_open == 0) {
        clock->opened_ns = monotonic_ns();
    }
    clock->num_open++;
}

static inline void count_closed(struct BusyClock* clock) {
    if (clock->num_open == 1) {
        clock->total_ns = busy_ns(clock);
    }
    clock->num_open--;
}

static inline struct Source* find_source(const struct Reader* reader, int drive, long long file) {
    return &reader->setup.sources[drive * reader->setup.num_files + file];
}
