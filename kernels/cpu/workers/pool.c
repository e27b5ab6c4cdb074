// Makes a pool, and starts, wakes and stops its threads.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/workers/pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/matvec.h"

struct WorkerPool* workers_create(struct Mailbox* mailbox, int num_workers) {
    const size_t workers_bytes = num_workers * sizeof(struct Worker);
    const size_t ranges_bytes = num_workers * sizeof(struct RangeProgress);
    const size_t slots_bytes = INPUT_SLOTS * input_bytes(MAX_JOB_COLUMNS);
    const size_t mapped_bytes = sizeof(struct WorkerPool) + workers_bytes +
                                PHASE_COUNT * ranges_bytes + num_workers * slots_bytes +
                                num_workers * sizeof(pthread_t);

    // The pages start as zeros. They take RAM only once a worker touches them, on its own NUMA
    // node.
    unsigned char* next = mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (next == MAP_FAILED) {
        return NULL;
    }
    // Most of the slots stay untouched, and huge pages would give them RAM all the same.
    madvise(next, mapped_bytes, MADV_NOHUGEPAGE);

    struct WorkerPool* pool = (struct WorkerPool*)next;
    next += sizeof(struct WorkerPool);
    pool->mailbox = mailbox;
    pool->num_workers = num_workers;
    pool->mapped_bytes = mapped_bytes;
    pool->process = getpid();

    pool->workers = (struct Worker*)next;
    next += workers_bytes;
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        pool->ranges[phase] = (struct RangeProgress*)next;
        next += ranges_bytes;
    }
    for (int i = 0; i < num_workers; i++) {
        pool->workers[i].pool = pool;
        pool->workers[i].index = i;
        pool->workers[i].slots = next;
        next += slots_bytes;
    }
    pool->threads = (pthread_t*)next;
    return pool;
}

static void* run_thread(void* argument) {
    struct Worker* worker = argument;
    workers_serve(worker->pool, worker->index);
    return NULL;
}

int workers_start(struct WorkerPool* pool, const int* cpus, bool yield_cpus) {
    for (int i = 0; i < pool->num_workers; i++) {
        const int error =
            start_thread(&pool->threads[i], "ntx-worker", run_thread, &pool->workers[i]);
        if (error) {
            workers_stop(pool);
            return error;
        }
        pool->num_threads++;
        hold_to_cpus(pool->threads[i], cpus + i, 1);
        if (yield_cpus) {  // A sandbox may refuse this too.
            pthread_setschedparam(pool->threads[i], SCHED_IDLE, &(struct sched_param){0});
        }
    }
    return 0;
}

void sleep_until_next_pass(struct WorkerPool* pool, long long passes_begun) {
    // A waker changes what is checked here, then `wake_count`, and then looks for sleepers. So
    // either the check fails, or the futex does not wait, or the waker finds this sleeper.
    __atomic_add_fetch(&pool->num_sleeping, 1, __ATOMIC_SEQ_CST);
    const int wake_count = __atomic_load_n(&pool->wake_count, __ATOMIC_SEQ_CST);
    if (load_word(&pool->passes_begun) == passes_begun && !load_word(&pool->is_stopping)) {
        syscall(SYS_futex, &pool->wake_count, FUTEX_WAIT_PRIVATE, wake_count, NULL, NULL, 0);
    }
    __atomic_sub_fetch(&pool->num_sleeping, 1, __ATOMIC_SEQ_CST);
}

static void wake_sleepers(struct WorkerPool* pool) {
    __atomic_add_fetch(&pool->wake_count, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&pool->num_sleeping, __ATOMIC_SEQ_CST) > 0) {
        syscall(SYS_futex, &pool->wake_count, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    }
}

int64_t workers_begin_pass(struct WorkerPool* pool) {
    const long long passes_begun = __atomic_add_fetch(&pool->passes_begun, 1, __ATOMIC_SEQ_CST);
    wake_sleepers(pool);
    return passes_begun;
}

void workers_read_counters(const struct WorkerPool* pool, struct WorkerCounters* totals) {
    memset(totals, 0, sizeof *totals);
    for (int i = 0; i < pool->num_workers; i++) {
        // Each count is read before its time, and written after it, so none lacks its time.
        const struct WorkerCounters* counters = &pool->workers[i].counters;
        totals->jobs += __atomic_load_n(&counters->jobs, __ATOMIC_ACQUIRE);
        totals->job_ns += __atomic_load_n(&counters->job_ns, __ATOMIC_RELAXED);
        for (int type = 0; type < WEIGHT_TYPE_LIMIT; type++) {
            totals->weight_bytes[type] +=
                __atomic_load_n(&counters->weight_bytes[type], __ATOMIC_ACQUIRE);
            totals->busy_ns[type] += __atomic_load_n(&counters->busy_ns[type], __ATOMIC_RELAXED);
        }
    }
}

// A thread needs a CPU to exit, and its own may be busy. Only a privileged process may raise the
// priority again, so the thread also gets all of the caller's CPUs.
static void hurry_thread(pthread_t thread) {
    pthread_setschedparam(thread, SCHED_OTHER, &(struct sched_param){0});
    cpu_set_t callers_cpus;
    if (sched_getaffinity(0, sizeof callers_cpus, &callers_cpus) == 0) {
        pthread_setaffinity_np(thread, sizeof callers_cpus, &callers_cpus);
    }
}

void workers_stop(struct WorkerPool* pool) {
    if (pool->process != getpid()) {
        return;
    }
    for (int i = 0; i < pool->num_threads; i++) {
        hurry_thread(pool->threads[i]);
    }
    raise_word(&pool->is_stopping, 1);
    wake_sleepers(pool);
    for (int i = 0; i < pool->num_threads; i++) {
        pthread_join(pool->threads[i], NULL);
    }
    pool->num_threads = 0;
}

void workers_destroy(struct WorkerPool* pool) {
    workers_stop(pool);
    munmap(pool, pool->mapped_bytes);
}
