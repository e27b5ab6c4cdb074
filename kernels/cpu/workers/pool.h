// The state of a pool and of its workers.
#pragma once
#include <pthread.h>
#include <sys/types.h>

#include "cpu/threads.h"
#include "cpu/workers/chunks.h"
#include "cpu/workers/job.h"
#include "cpu/workers/workers.h"

enum {
    // A worker computes at most this many rows before it writes their results.
    MAX_PIECE_ROWS = 512,
    // Gate and up can differ in type, and then need each token quantised twice.
    INPUT_SLOTS = 2 * MAX_JOB_ROWS,
};

struct Worker {
    // Other threads read these two. The hazard names the job and the result buffer that this worker
    // may be writing to, in the form of `done`. It is 0 between writes.
    _Alignas(SHARING_BYTES) long long hazard;
    _Alignas(SHARING_BYTES) struct WorkerCounters counters;

    // The rest is private.
    _Alignas(SHARING_BYTES) struct WorkerPool* pool;
    int index;
    struct JobCopy copy;
    long long first_sight_ns;  // of the job
    int buffer;                // The job's result buffer, or -1 until this worker needs it.

    // These hold a piece's results, as [pair][row].
    float dots[MAX_JOB_ROWS * MAX_PIECE_ROWS];
    float up_dots[MAX_JOB_ROWS * MAX_PIECE_ROWS];

    const float* slot_sources[INPUT_SLOTS];  // what each slot holds in this phase, or NULL
    unsigned char* slots;                    // quantised inputs
    _Alignas(SHARING_BYTES) float unquantized[MAX_JOB_COLUMNS];
};

struct WorkerPool {
    // These are set once.
    struct Mailbox* mailbox;
    int num_workers;
    struct Worker* workers;
    struct RangeProgress* ranges[PHASE_COUNT];  // [phase][worker]
    size_t mapped_bytes;

    // Only the thread that starts and stops the pool uses these.
    pid_t process;
    pthread_t* threads;
    int num_threads;

    _Alignas(SHARING_BYTES) long long passes_begun;
    long long is_stopping;
    int wake_count;  // Sleeping workers wait on this futex.
    int num_sleeping;

    _Alignas(SHARING_BYTES) long long chosen_buffer;  // in the form of `done`
    long long chooser_first_sight_ns;

    _Alignas(SHARING_BYTES) long long last_counted_job;
};

static inline const float* mailbox_inputs(const struct Mailbox* mailbox) {
    return (const float*)(mailbox + 1);
}

static inline float* mailbox_results(struct Mailbox* mailbox, int buffer) {
    return (float*)(mailbox + 1) + mailbox->input_floats + buffer * mailbox->result_floats;
}

// Returns whether the worker should go on with its job.
static inline bool job_is_wanted(const struct Worker* worker) {
    const struct WorkerPool* pool = worker->pool;
    return job_is_live(pool->mailbox, worker->copy.number) && !load_word(&pool->is_stopping);
}

#pragma GCC visibility push(hidden)

// Sleeps unless a pass has begun after the given ones, or the pool is stopping. It may end early.
void sleep_until_next_pass(struct WorkerPool* pool, long long passes_begun);

#pragma GCC visibility pop
