// Each thread claims a row and blocks in its read, which gives a deep queue on any file system.
//
// A token has only a few rows, and they are often cached. So the caller first tries those itself,
// without blocking, and wakes threads only for the others.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/rows/row_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "cpu/threads.h"

#define MAX_TRIED_ROWS 64  // The caller tries the rows of a job up to this size.

struct RowReader {
    int descriptor;
    int row_bytes;

    // These describe the job. They change only while no thread works on it.
    const long long* offsets;
    unsigned char* out;
    bool is_cached[MAX_TRIED_ROWS];  // The caller has read that row.
    int num_tried;

    atomic_int unclaimed;
    atomic_int error;

    pthread_mutex_t mutex;
    pthread_cond_t has_work;
    pthread_cond_t is_idle;
    int num_rows;
    int num_working;
    bool is_closing;
    int num_threads;
    pthread_t threads[];
};

// Reads a row if that needs no wait. For a miss, Linux 5.9 and later start the read.
static bool try_row(const RowReader* reader, int row) {
    const struct iovec target = {reader->out + (size_t)row * reader->row_bytes, reader->row_bytes};
    const long long result =
        preadv2(reader->descriptor, &target, 1, reader->offsets[row], RWF_NOWAIT);
    return result == reader->row_bytes;
}

// Returns 0, an errno, or ROWS_PAST_END.
static int read_row(const RowReader* reader, int row) {
    unsigned char* target = reader->out + (size_t)row * reader->row_bytes;
    long long done = 0;
    while (done < reader->row_bytes) {
        const long long result = pread(reader->descriptor, target + done, reader->row_bytes - done,
                                       reader->offsets[row] + done);
        if (result > 0) {
            done += result;
        } else if (result == 0) {
            return ROWS_PAST_END;
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

// Reads rows until none is left to claim. A failure ends the job.
static void read_rows(RowReader* reader) {
    int unclaimed;
    while ((unclaimed = atomic_fetch_sub(&reader->unclaimed, 1)) > 0) {
        const int row = reader->num_rows - unclaimed;
        if (row < reader->num_tried && reader->is_cached[row]) {
            continue;
        }
        const int error = read_row(reader, row);
        if (error != 0) {
            atomic_store(&reader->error, error);
            atomic_store(&reader->unclaimed, 0);
        }
    }
}

static void* run_thread(void* argument) {
    RowReader* reader = argument;
    pthread_mutex_lock(&reader->mutex);
    while (!reader->is_closing) {
        if (atomic_load(&reader->unclaimed) <= 0) {
            pthread_cond_wait(&reader->has_work, &reader->mutex);
            continue;
        }
        reader->num_working++;
        pthread_mutex_unlock(&reader->mutex);
        read_rows(reader);
        pthread_mutex_lock(&reader->mutex);
        if (--reader->num_working == 0) {
            pthread_cond_signal(&reader->is_idle);
        }
    }
    pthread_mutex_unlock(&reader->mutex);
    return NULL;
}

// Drops the rows that no thread has claimed, and waits for the reads in flight.
static void end_job(RowReader* reader) {
    pthread_mutex_lock(&reader->mutex);
    atomic_store(&reader->unclaimed, 0);
    while (reader->num_working > 0) {
        pthread_cond_wait(&reader->is_idle, &reader->mutex);
    }
    pthread_mutex_unlock(&reader->mutex);
}

RowReader* row_reader_open(int descriptor, int row_bytes, int num_threads) {
    RowReader* reader = calloc(1, sizeof(RowReader) + num_threads * sizeof(pthread_t));
    if (!reader) {
        return NULL;
    }
    reader->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (reader->descriptor < 0) {
        free(reader);
        return NULL;
    }
    reader->row_bytes = row_bytes;
    pthread_mutex_init(&reader->mutex, NULL);
    pthread_cond_init(&reader->has_work, NULL);
    pthread_cond_init(&reader->is_idle, NULL);

    // Fewer threads only make the queue shallower, since the caller reads too.
    while (reader->num_threads < num_threads) {
        pthread_t* thread = &reader->threads[reader->num_threads];
        if (start_thread(thread, "ntx-rows", run_thread, reader) != 0) {
            break;
        }
        reader->num_threads++;
    }
    return reader;
}

void row_reader_close(RowReader* reader) {
    end_job(reader);
    pthread_mutex_lock(&reader->mutex);
    reader->is_closing = true;
    pthread_cond_broadcast(&reader->has_work);
    pthread_mutex_unlock(&reader->mutex);
    for (int i = 0; i < reader->num_threads; i++) {
        pthread_join(reader->threads[i], NULL);
    }
    pthread_cond_destroy(&reader->is_idle);
    pthread_cond_destroy(&reader->has_work);
    pthread_mutex_destroy(&reader->mutex);
    close(reader->descriptor);
    free(reader);
}

void row_reader_start(RowReader* reader, const long long* offsets, int num_rows,
                      unsigned char* out) {
    end_job(reader);
    reader->offsets = offsets;
    reader->out = out;
    reader->num_rows = num_rows;
    reader->num_tried = num_rows <= MAX_TRIED_ROWS ? num_rows : 0;
    atomic_store(&reader->error, 0);

    int num_missing = num_rows;
    for (int row = 0; row < reader->num_tried; row++) {
        reader->is_cached[row] = try_row(reader, row);
        num_missing -= reader->is_cached[row];
    }
    if (num_missing == 0) {
        return;
    }
    pthread_mutex_lock(&reader->mutex);
    atomic_store(&reader->unclaimed, num_rows);
    pthread_mutex_unlock(&reader->mutex);
    for (int i = 0; i < num_missing && i < reader->num_threads; i++) {
        pthread_cond_signal(&reader->has_work);
    }
}

int row_reader_wait(RowReader* reader) {
    read_rows(reader);
    end_job(reader);
    return atomic_load(&reader->error);
}
