#include "cpu/workers/results.h"

// Returns the first buffer after `previous` on which no earlier job has a hazard, or -1.
static int find_safe_buffer(const struct WorkerPool* pool, long long number, int previous) {
    bool has_hazard[RESULT_BUFFERS] = {false};
    for (int i = 0; i < pool->num_workers; i++) {
        const long long hazard = load_word(&pool->workers[i].hazard);
        if (hazard != 0 && hazard / RESULT_BUFFERS < number) {
            has_hazard[hazard % RESULT_BUFFERS] = true;
        }
    }
    for (int step = 1; step <= RESULT_BUFFERS; step++) {
        const int buffer = (previous + step) % RESULT_BUFFERS;
        if (!has_hazard[buffer]) {
            return buffer;
        }
    }
    return -1;
}

// Returns the buffer on which all workers agree for this job, or -1 if the job ended first.
static int agree_on_buffer(struct Worker* worker) {
    struct WorkerPool* pool = worker->pool;
    const long long number = worker->copy.number;
    while (job_is_wanted(worker)) {
        const long long chosen = load_word(&pool->chosen_buffer);
        if (chosen / RESULT_BUFFERS >= number) {
            return chosen / RESULT_BUFFERS == number ? (int)(chosen % RESULT_BUFFERS) : -1;
        }
        const int buffer = find_safe_buffer(pool, number, (int)(chosen % RESULT_BUFFERS));
        if (buffer < 0) {
            // Each buffer has a worker that was descheduled in the middle of a write.
            pause_polling();
            continue;
        }
        raise_word(&pool->chooser_first_sight_ns, worker->first_sight_ns);
        replace_word(&pool->chosen_buffer, chosen, number * RESULT_BUFFERS + buffer);
    }
    return -1;
}

float* job_results(struct Worker* worker) {
    if (worker->buffer < 0) {
        worker->buffer = agree_on_buffer(worker);
    }
    return worker->buffer < 0 ? NULL : mailbox_results(worker->pool->mailbox, worker->buffer);
}

static long long job_and_buffer(const struct Worker* worker) {
    return worker->copy.number * RESULT_BUFFERS + worker->buffer;
}

bool write_results(struct Worker* worker, const float* values, int count, int length, size_t offset,
                   size_t stride) {
    float* results = job_results(worker);
    if (!results) {
        return false;
    }
    __atomic_store_n(&worker->hazard, job_and_buffer(worker), __ATOMIC_SEQ_CST);
    const bool is_wanted = job_is_wanted(worker);
    if (is_wanted) {
        for (int i = 0; i < count; i++) {
            write_shared_floats(results + offset + i * stride, values + i * length, length);
        }
    }
    __atomic_store_n(&worker->hazard, 0, __ATOMIC_RELEASE);
    return is_wanted;
}

void publish_results(struct Worker* worker, long long* word) {
    if (job_results(worker)) {
        raise_word(word, job_and_buffer(worker));
    }
}
