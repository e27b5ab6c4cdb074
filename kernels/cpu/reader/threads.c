// A reading thread is handed its piece before it wakes, so it starts without taking the lock. It
// never spins for the next one: the CPU's workers, which have a lower priority, need its core as
// soon as an expert has landed.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/reader/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/reader/dispatch.h"
#include "cpu/reader/piece.h"
#include "cpu/reader/reads.h"

static void wake_group(struct Reader* reader, int group, uint32_t bits) {
    uint32_t* wake_count = &reader->wake_counts[group];
    __atomic_add_fetch(wake_count, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, wake_count, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

static void wake_threads(struct Reader* reader, struct Wakeups wakeups) {
    for (int group = 0; group < MAX_GROUPS; group++) {
        if (wakeups.bits[group]) {
            wake_group(reader, group, wakeups.bits[group]);
        }
    }
}

void dispatch_and_unlock(struct Reader* reader) {
    const struct Wakeups wakeups = dispatch_pieces(reader);
    pthread_mutex_unlock(&reader->lock);
    wake_threads(reader, wakeups);
}

// Returns false if the reader stops instead.
static bool wait_for_piece(struct ReadingThread* thread) {
    uint32_t* wake_count = &thread->reader->wake_counts[thread->index / GROUP_THREADS];
    const uint32_t bit = 1u << thread->index % GROUP_THREADS;
    while (true) {
        // A waker changes what is checked here, and then the count. So either the check sees the
        // change, or the futex does not wait, or the waker finds this sleeper.
        const uint32_t seen_count = __atomic_load_n(wake_count, __ATOMIC_SEQ_CST);
        const bool is_stopping = load_flag(&thread->reader->is_stopping);
        if (load_flag(&thread->has_piece)) {
            return true;
        }
        if (is_stopping) {
            return false;
        }
        syscall(SYS_futex, wake_count, FUTEX_WAIT_BITSET_PRIVATE, seen_count, NULL, NULL, bit);
    }
}

static void* run_reading_thread(void* argument) {
    struct ReadingThread* thread = argument;
    struct Reader* reader = thread->reader;
    while (wait_for_piece(thread)) {
        const bool was_read = read_piece(reader, &thread->piece);
        pthread_mutex_lock(&reader->lock);
        finish_piece(reader, thread, was_read);
        struct Wakeups wakeups = dispatch_pieces(reader);
        pthread_mutex_unlock(&reader->lock);
        // The first of the new pieces is this thread's own.
        wakeups.bits[thread->index / GROUP_THREADS] &= ~(1u << thread->index % GROUP_THREADS);
        wake_threads(reader, wakeups);
    }
    return NULL;
}

// The GPU posts nothing between passes, nor while an urgent read is open, unless it has said so.
static bool may_get_commands(const struct Reader* reader) {
    return reader->is_in_pass && (reader->urgent_reads.num_open == 0 || reader->expects_more);
}

// Sleeps until the GPU may post. Returns false if the reader stops.
static bool wait_until_poller_needed(struct Reader* reader) {
    pthread_mutex_lock(&reader->lock);
    while (!reader->is_stopping && !may_get_commands(reader)) {
        pthread_cond_wait(&reader->poller_needed, &reader->lock);
    }
    const bool is_needed = !reader->is_stopping;
    pthread_mutex_unlock(&reader->lock);
    return is_needed;
}

static bool has_news(const struct Reader* reader) {
    const struct ReadQueue* queue = reader->setup.queue;
    return load_word(&queue->posted) != load_word(&reader->num_taken) || load_word(&queue->stalled);
}

static void* run_poller(void* argument) {
    struct Reader* reader = argument;
    while (wait_until_poller_needed(reader)) {
        while (load_flag(&reader->is_in_pass) && !has_news(reader)) {
            pause_polling();
        }
        pthread_mutex_lock(&reader->lock);
        if (reader->is_in_pass) {
            take_commands(reader);
        }
        dispatch_and_unlock(reader);
    }
    return NULL;
}

static int start_threads(struct Reader* reader) {
    for (int i = 0; i < reader->setup.num_threads; i++) {
        struct ReadingThread* thread = &reader->threads[i];
        const int error = start_thread(&thread->handle, "ntx-read", run_reading_thread, thread);
        if (error) {
            return error;
        }
        reader->num_started++;
    }
    const int error = start_thread(&reader->poller, "ntx-poller", run_poller, reader);
    reader->has_poller = !error;
    return error;
}

int reader_start(struct Reader* reader, const int* poller_cpus, int num_poller_cpus) {
    const int error = start_threads(reader);
    if (error) {
        reader_stop(reader);
        return error;
    }
    hold_to_cpus(reader->poller, poller_cpus, num_poller_cpus);
    return 0;
}

void reader_stop(struct Reader* reader) {
    if (reader->process != getpid() || load_flag(&reader->is_stopping)) {
        return;
    }
    pthread_mutex_lock(&reader->lock);
    fail_reader(reader);
    store_flag(&reader->is_in_pass, false);
    store_flag(&reader->is_stopping, true);
    pthread_cond_signal(&reader->poller_needed);
    pthread_mutex_unlock(&reader->lock);
    for (int group = 0; group < MAX_GROUPS; group++) {
        wake_group(reader, group, FUTEX_BITSET_MATCH_ANY);
    }

    if (reader->has_poller) {
        pthread_join(reader->poller, NULL);
    }
    for (int i = 0; i < reader->num_started; i++) {
        pthread_join(reader->threads[i].handle, NULL);
    }
    // This ends the reads that were posted meanwhile, and releases a stream that waits for them.
    pthread_mutex_lock(&reader->lock);
    take_commands(reader);
    pthread_mutex_unlock(&reader->lock);
}
