// Threads claim items one by one, and the caller waits only for items that were claimed. So a
// worker that is asleep, or that has no core, holds up nothing: the others do its share.
//
// Only a worker that loses its core in the middle of an item stalls the caller. Such a worker then
// rests for longer than the stall, which keeps a busy machine near the speed of one thread.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/backend/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "cpu/threads.h"

// A waiting thread polls for this long before it sleeps, which spans Python's time between ops.
#define POLL_NS 200000
// A worker that was off its core for this long rests for a multiple of that time, up to a limit.
#define MIN_STALL_NS 1000000
#define REST_PER_STALL 16
#define MAX_REST_NS 500000000
#define REST_STEP_NS 5000000  // A resting worker checks this often whether the pool is closing.

// Lets threads sleep until a condition holds. Waking them is free while none sleeps.
typedef struct {
    pthread_cond_t changed;
    atomic_int num_sleepers;
} WaitQueue;

struct ThreadPool {
    // A thread may read these three only while it holds an unfinished item.
    ItemFunction* function;
    const void* args;
    int num_items;

    atomic_int unclaimed;
    atomic_int unfinished;
    atomic_bool is_closing;

    pthread_mutex_t mutex;
    WaitQueue for_work;
    WaitQueue for_finish;
    int num_workers;
    pthread_t workers[];
};

// Returns a clock that runs only while the calling thread does not.
static int64_t off_core_ns(void) {
    return monotonic_ns() - read_clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

static bool has_work_or_closes(ThreadPool* pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->is_closing);
}

static bool is_finished(ThreadPool* pool) {
    return atomic_load(&pool->unfinished) == 0;
}

static void wait_until(ThreadPool* pool, WaitQueue* queue, bool condition(ThreadPool*)) {
    const int64_t deadline_ns = monotonic_ns() + POLL_NS;
    do {
        if (condition(pool)) {
            return;
        }
        // The caller keeps its core, since on a busy machine it would not get it back for long.
        if (queue == &pool->for_work) {
            sched_yield();
        }
    } while (monotonic_ns() < deadline_ns);

    // The count rises before the last check, so either we see the change or the waker sees us.
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&queue->num_sleepers, 1);
    while (!condition(pool)) {
        pthread_cond_wait(&queue->changed, &pool->mutex);
    }
    atomic_fetch_sub(&queue->num_sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_all(ThreadPool* pool, WaitQueue* queue) {
    if (atomic_load(&queue->num_sleepers) > 0) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&queue->changed);
        pthread_mutex_unlock(&pool->mutex);
    }
}

// Runs items until none is left to claim.
static void run_items(ThreadPool* pool) {
    int unclaimed = atomic_load(&pool->unclaimed);
    while (unclaimed > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &unclaimed, unclaimed - 1)) {
            continue;
        }
        pool->function(pool->args, pool->num_items - unclaimed);
        if (atomic_fetch_sub(&pool->unfinished, 1) == 1) {
            wake_all(pool, &pool->for_finish);
        }
        unclaimed = atomic_load(&pool->unclaimed);
    }
}

static void rest_after_stall(ThreadPool* pool, int64_t stall_ns) {
    const struct timespec step = {.tv_nsec = REST_STEP_NS};
    int64_t rested_ns = 0;
    while (rested_ns < REST_PER_STALL * stall_ns && rested_ns < MAX_REST_NS) {
        if (atomic_load(&pool->is_closing)) {
            return;
        }
        nanosleep(&step, NULL);
        rested_ns += REST_STEP_NS;
    }
}

static void* run_worker(void* argument) {
    ThreadPool* pool = argument;
    while (!atomic_load(&pool->is_closing)) {
        const int64_t before_ns = off_core_ns();
        run_items(pool);
        const int64_t stall_ns = off_core_ns() - before_ns;
        if (stall_ns >= MIN_STALL_NS) {
            rest_after_stall(pool, stall_ns);
        }
        wait_until(pool, &pool->for_work, has_work_or_closes);
    }
    return NULL;
}

ThreadPool* thread_pool_open(int num_threads) {
    const int num_workers = max_int(num_threads - 1, 0);
    ThreadPool* pool = calloc(1, sizeof(ThreadPool) + num_workers * sizeof(pthread_t));
    if (!pool) {
        return NULL;
    }
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->for_work.changed, NULL);
    pthread_cond_init(&pool->for_finish.changed, NULL);

    while (pool->num_workers < num_workers) {
        if (start_thread(&pool->workers[pool->num_workers], "ntx-compute", run_worker, pool) != 0) {
            break;
        }
        pool->num_workers++;
    }

    if (pool->num_workers < num_workers) {
        thread_pool_close(pool);
        return NULL;
    }
    return pool;
}

void thread_pool_close(ThreadPool* pool) {
    atomic_store(&pool->is_closing, true);
    wake_all(pool, &pool->for_work);
    for (int i = 0; i < pool->num_workers; i++) {
        pthread_join(pool->workers[i], NULL);
    }
    pthread_cond_destroy(&pool->for_finish.changed);
    pthread_cond_destroy(&pool->for_work.changed);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void parallel_for(ThreadPool* pool, int num_items, ItemFunction* function, const void* args) {
    if (!pool || pool->num_workers == 0 || num_items <= 1) {
        for (int item = 0; item < num_items; item++) {
            function(args, item);
        }
        return;
    }
    pool->function = function;
    pool->args = args;
    pool->num_items = num_items;
    atomic_store(&pool->unfinished, num_items);
    atomic_store(&pool->unclaimed, num_items);  // This publishes the loop.
    wake_all(pool, &pool->for_work);

    run_items(pool);
    wait_until(pool, &pool->for_finish, is_finished);
}
