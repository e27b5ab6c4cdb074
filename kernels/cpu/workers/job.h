// A worker's private copy of a job, and the shapes that follow from it.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "cores/mailbox.h"
#include "cpu/workers/shared_words.h"

enum { MAX_JOB_COLUMNS = 65536 };

enum { GATE_MATRIX, UP_MATRIX, DOWN_MATRIX, JOB_MATRIX_COUNT };

// A job of matrices has the first phase, and a job of experts the other two. A phase numbers its
// rows through all matrices or experts. In the second, a row of gate and its row of up are one.
enum Phase { MATRICES_PHASE, GATE_UP_PHASE, DOWN_PHASE, PHASE_COUNT };

struct JobCopy {
    long long number;
    struct Job job;
    size_t row_bytes[JOB_MATRIX_COUNT];

    // These are only for experts.
    int n_embd;
    int n_ff;
    int num_experts;
    int first_pairs[MAX_JOB_PAIRS + 1];  // of each expert; the last entry is the number of pairs
};

// Returns whether the job is posted and not done. If it is, all that was read from the mailbox
// before this call belongs to it.
static inline bool job_is_live(const struct Mailbox* mailbox, long long number) {
    finish_shared_reads();
    return load_word(&mailbox->posted) == number &&
           load_word(&mailbox->done) < number * RESULT_BUFFERS;
}

#pragma GCC visibility push(hidden)

// Copies the posted job. Returns false if it is no longer live, or does not fit the mailbox or the
// kernels. The GPU then withdraws it, as it would if the workers were slow.
bool copy_job(const struct Mailbox* mailbox, long long number, struct JobCopy* copy);

int phase_rows(const struct JobCopy* copy, enum Phase phase);

// Returns the size of all weights that the phase reads.
size_t phase_bytes(const struct JobCopy* copy, enum Phase phase);

#pragma GCC visibility pop
