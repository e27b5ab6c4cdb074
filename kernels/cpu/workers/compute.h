// Computes rows of a job in a worker's private memory, and then writes their results.
#pragma once
#include "cpu/workers/pool.h"

// This is what some rows cost, for each of the job's matrices.
struct RowsCost {
    int64_t weight_bytes[JOB_MATRIX_COUNT];
    int64_t busy_ns[JOB_MATRIX_COUNT];
    long long clock_ns;  // The time up to this moment is accounted for.
};

struct WeightSpan {
    const unsigned char* data;
    size_t nbytes;
};

#pragma GCC visibility push(hidden)

// Empties the slots of quantised inputs. Each phase begins with this.
void forget_inputs(struct Worker* worker);

// Computes a chunk, and adds to `cost`. Returns false if the job has ended.
bool compute_chunk(struct Worker* worker, enum Phase phase, struct Chunk chunk,
                   struct RowsCost* cost);

// Returns the weights of some rows of the down phase, as far as they belong to one expert.
struct WeightSpan leading_down_weights(const struct JobCopy* copy, struct Chunk rows);

#pragma GCC visibility pop
