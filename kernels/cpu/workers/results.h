// Guards the result buffers against late writes.
//
// A worker can be descheduled between finding its job live and writing its results. So it first
// announces a *hazard* on the buffer, and only then checks the job. A later job looks at the
// hazards only after the earlier job has ended. Either it sees the hazard and takes another buffer,
// or the late worker sees that its job has ended.
#pragma once
#include "cpu/workers/pool.h"

#pragma GCC visibility push(hidden)

// Returns the job's result buffer, and chooses it if no worker has. Returns NULL if the job ended.
float* job_results(struct Worker* worker);

// Writes values[i * length + j] to results[offset + i * stride + j], for i below `count` and j
// below `length`. Returns false, and writes nothing, if the job has ended.
bool write_results(struct Worker* worker, const float* values, int count, int length, size_t offset,
                   size_t stride);

// Raises `gated` or `done` to this job and its buffer.
void publish_results(struct Worker* worker, long long* word);

#pragma GCC visibility pop
