#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/reader/reader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu/reader/reads.h"
#include "cpu/reader/threads.h"

// The pieces of an expert end almost together. So a thread spins for the lock before it sleeps.
static void init_lock(pthread_mutex_t* lock) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

struct Reader* reader_create(const struct ReaderSetup* setup) {
    const size_t nbytes = sizeof(struct Reader) + setup->num_drives * sizeof(struct Drive);
    void* memory;
    if (posix_memalign(&memory, _Alignof(struct Reader), nbytes)) {
        return NULL;
    }
    struct Reader* reader = memset(memory, 0, nbytes);
    reader->setup = *setup;
    reader->process = getpid();
    init_lock(&reader->lock);
    pthread_cond_init(&reader->poller_needed, NULL);
    pthread_cond_init(&reader->all_ended, NULL);
    TAILQ_INIT(&reader->urgent_backlog.reads);
    TAILQ_INIT(&reader->guess_backlog.reads);

    for (int i = setup->num_threads - 1; i >= 0; i--) {
        reader->threads[i].reader = reader;
        reader->threads[i].index = i;
        reader->idle_threads[reader->num_idle++] = i;
    }
    for (int i = 0; i < setup->num_drives; i++) {
        reader->drives[i].is_working = true;
    }
    return reader;
}

void reader_begin_pass(struct Reader* reader) {
    pthread_mutex_lock(&reader->lock);
    store_flag(&reader->is_in_pass, true);
    pthread_mutex_unlock(&reader->lock);
    pthread_cond_signal(&reader->poller_needed);
}

bool reader_end_pass(struct Reader* reader) {
    pthread_mutex_lock(&reader->lock);
    store_flag(&reader->is_in_pass, false);
    take_commands(reader);
    const bool has_failed = reader->has_failed;
    dispatch_and_unlock(reader);
    return !has_failed;
}

bool reader_settle(struct Reader* reader) {
    pthread_mutex_lock(&reader->lock);
    store_flag(&reader->is_in_pass, false);
    take_commands(reader);
    drop_guesses(reader);
    dispatch_and_unlock(reader);

    pthread_mutex_lock(&reader->lock);
    while (reader->open_reads.num_open > 0) {
        pthread_cond_wait(&reader->all_ended, &reader->lock);
    }
    // The poller may still be taking a last look at these words.
    struct ReadQueue* queue = reader->setup.queue;
    store_word(&reader->num_taken, 0);
    store_word(&queue->posted, 0);
    store_word(&queue->stalled, 0);
    memset(queue->ended, 0, sizeof queue->ended);
    memset(queue->commands, 0, sizeof queue->commands);
    const bool has_failed = reader->has_failed;
    pthread_mutex_unlock(&reader->lock);
    return !has_failed;
}

void reader_tune_drive(struct Reader* reader, int drive, long long piece_bytes, int depth) {
    pthread_mutex_lock(&reader->lock);
    reader->drives[drive].piece_bytes = piece_bytes;
    reader->drives[drive].depth = depth;
    dispatch_and_unlock(reader);
}

void reader_set_working(struct Reader* reader, int drive, bool is_working) {
    pthread_mutex_lock(&reader->lock);
    reader->drives[drive].is_working = is_working;
    dispatch_and_unlock(reader);
}

void reader_trust_stamp(struct Reader* reader, int drive, int file, const struct Stamp* stamp) {
    pthread_mutex_lock(&reader->lock);
    find_source(reader, drive, file)->trusted_stamp = *stamp;
    pthread_mutex_unlock(&reader->lock);
}

void reader_read_totals(struct Reader* reader, struct ReaderTotals* totals) {
    pthread_mutex_lock(&reader->lock);
    totals->nbytes = reader->bytes_read;
    totals->urgent_ns = busy_ns(&reader->urgent_reads);
    totals->busy_ns = busy_ns(&reader->open_reads);
    pthread_mutex_unlock(&reader->lock);
}

void reader_read_drive_totals(struct Reader* reader, int drive, struct DriveTotals* totals) {
    pthread_mutex_lock(&reader->lock);
    totals->nbytes = reader->drives[drive].bytes_while_urgent;
    totals->busy_ns = busy_ns(&reader->drives[drive].urgent_pieces);
    pthread_mutex_unlock(&reader->lock);
}

void reader_destroy(struct Reader* reader) {
    reader_stop(reader);
    free(reader);
}
