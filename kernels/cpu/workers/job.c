#include "cpu/workers/job.h"

#include <string.h>

#include "cpu/matvec.h"
#include "cpu/workers/workers.h"

// Returns the size of a row, or 0 if the workers cannot multiply by it.
static size_t checked_row_bytes(int type, int columns) {
    if (type < 0 || type >= WEIGHT_TYPE_LIMIT) {
        return 0;
    }
    if (columns <= 0 || columns > MAX_JOB_COLUMNS || columns % 32 != 0) {
        return 0;
    }
    return row_bytes(type, columns);
}

static bool describe_matrices(const struct Mailbox* mailbox, struct JobCopy* copy) {
    long long total_rows = 0;
    for (int i = 0; i < JOB_MATRIX_COUNT; i++) {
        const struct JobMatrix* matrix = &copy->job.matrices[i];
        copy->row_bytes[i] = 0;
        if (matrix->rows == 0) {
            continue;
        }
        copy->row_bytes[i] = checked_row_bytes(matrix->type, matrix->columns);
        if (matrix->rows < 0 || !copy->row_bytes[i] || matrix->columns > mailbox->input_floats) {
            return false;
        }
        total_rows += matrix->rows;
    }
    return total_rows <= mailbox->result_floats;
}

// Finds the runs of pairs that have the same weights.
static void group_pairs(struct JobCopy* copy) {
    const struct JobPair* pairs = copy->job.pairs;
    int first_pair = 0;
    copy->num_experts = 0;
    for (int pair = 0; pair < copy->job.num_pairs; pair++) {
        const bool is_other =
            memcmp(pairs[pair].data, pairs[first_pair].data, sizeof pairs->data) != 0;
        if (pair == 0 || is_other || pair - first_pair == MAX_JOB_ROWS) {
            first_pair = pair;
            copy->first_pairs[copy->num_experts++] = pair;
        }
    }
    copy->first_pairs[copy->num_experts] = copy->job.num_pairs;
}

static bool describe_experts(const struct Mailbox* mailbox, struct JobCopy* copy) {
    const struct Job* job = &copy->job;
    copy->n_embd = job->matrices[GATE_MATRIX].columns;
    copy->n_ff = job->matrices[GATE_MATRIX].rows;
    for (int i = 0; i < JOB_MATRIX_COUNT; i++) {
        const int columns = i == DOWN_MATRIX ? copy->n_ff : copy->n_embd;
        copy->row_bytes[i] = checked_row_bytes(job->matrices[i].type, columns);
        if (!copy->row_bytes[i]) {
            return false;
        }
    }
    if (job->num_tokens < 0 || job->num_tokens > MAX_JOB_ROWS) {
        return false;
    }
    if (job->first_down_row < 0 || job->first_down_row > copy->n_embd) {
        return false;
    }
    for (int pair = 0; pair < job->num_pairs; pair++) {
        if (job->pairs[pair].token < 0 || job->pairs[pair].token >= job->num_tokens) {
            return false;
        }
    }
    group_pairs(copy);

    const int bias_floats = job->has_biases ? job->num_pairs * 2 * copy->n_ff : 0;
    const int input_floats = job->num_tokens * copy->n_embd + bias_floats;
    const int result_floats = job->num_pairs * (copy->n_ff + copy->n_embd);
    return input_floats <= mailbox->input_floats && result_floats <= mailbox->result_floats;
}

bool copy_job(const struct Mailbox* mailbox, long long number, struct JobCopy* copy) {
    struct Job* job = &copy->job;
    copy->number = number;
    read_shared_words(job, &mailbox->job, offsetof(struct Job, pairs));
    if (job->kind == JOB_MATRICES) {
        return job_is_live(mailbox, number) && describe_matrices(mailbox, copy);
    }

    if (job->kind != JOB_EXPERTS || job->num_pairs < 0 || job->num_pairs > MAX_JOB_PAIRS) {
        return false;
    }
    read_shared_words(job->pairs, mailbox->job.pairs, job->num_pairs * sizeof(struct JobPair));
    return job_is_live(mailbox, number) && describe_experts(mailbox, copy);
}

int phase_rows(const struct JobCopy* copy, enum Phase phase) {
    if (phase == GATE_UP_PHASE) {
        return copy->num_experts * copy->n_ff;
    }
    if (phase == DOWN_PHASE) {
        return copy->num_experts * (copy->n_embd - copy->job.first_down_row);
    }
    int rows = 0;
    for (int i = 0; i < JOB_MATRIX_COUNT; i++) {
        rows += copy->job.matrices[i].rows;
    }
    return rows;
}

size_t phase_bytes(const struct JobCopy* copy, enum Phase phase) {
    const size_t* row_sizes = copy->row_bytes;
    if (phase == GATE_UP_PHASE) {
        return phase_rows(copy, phase) * (row_sizes[GATE_MATRIX] + row_sizes[UP_MATRIX]);
    }
    if (phase == DOWN_PHASE) {
        return phase_rows(copy, phase) * row_sizes[DOWN_MATRIX];
    }
    size_t nbytes = 0;
    for (int i = 0; i < JOB_MATRIX_COUNT; i++) {
        nbytes += copy->job.matrices[i].rows * row_sizes[i];
    }
    return nbytes;
}
