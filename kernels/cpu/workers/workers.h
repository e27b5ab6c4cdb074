// Workers are native threads that compute the jobs of a mailbox (cores/mailbox.h).
//
// No worker leads, and none ever waits for a particular other one. Any of them may be descheduled
// at any instruction: the others then compute its share again, which gives the same bits.
//
// | File      | Job                                                                  |
// |-----------|----------------------------------------------------------------------|
// | pool.c    | Starts, wakes and stops the threads, and sums their counters         |
// | worker.c  | Waits for a job, and takes it through its phases                     |
// | job.c     | Makes a private copy of a job                                        |
// | chunks.c  | Cuts a phase into chunks, and records which are claimed and finished |
// | compute.c | Computes rows                                                        |
// | results.c | Chooses a result buffer, writes to it, and publishes it              |
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "cores/mailbox.h"

enum { WEIGHT_TYPE_LIMIT = 64 };  // ggml's numbers for the weight types are below this.

// These are running totals. A chunk or a job counts once, however many workers computed it.
struct WorkerCounters {
    int64_t jobs;
    int64_t job_ns;  // from the first sight of each job until it was done or withdrawn
    int64_t weight_bytes[WEIGHT_TYPE_LIMIT];
    int64_t busy_ns[WEIGHT_TYPE_LIMIT];
};

struct WorkerPool;

// Makes a pool without threads for a mailbox whose sizes are set. Returns NULL if memory is short.
struct WorkerPool* workers_create(struct Mailbox* mailbox, int num_workers);

// Starts a thread for each worker on its CPU. With `yield_cpus`, they run only while no other
// thread wants that CPU. Returns 0, or an errno value once it has stopped those that did start.
int workers_start(struct WorkerPool* pool, const int* cpus, bool yield_cpus);

// Is the body of a worker's thread. It returns once the pool is stopped.
void workers_serve(struct WorkerPool* pool, int index);

// Wakes the workers, and returns the passes begun. They spin until `passes_ended` reaches that.
int64_t workers_begin_pass(struct WorkerPool* pool);

void workers_read_counters(const struct WorkerPool* pool, struct WorkerCounters* totals);

// Joins the threads. Until then a late worker may still read the weights of any earlier job. It
// does nothing the second time, or in a forked child.
void workers_stop(struct WorkerPool* pool);

// Stops the pool, and frees it.
void workers_destroy(struct WorkerPool* pool);
