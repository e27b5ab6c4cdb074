// Shares a phase's rows among the workers.
//
// Each worker has a *home range* of rows, which it streams from front to back. A range is cut into
// chunks that shrink toward its end, so that the phase's tail is short. A worker that has finished
// its own range takes chunks from the others'.
//
// Every shared word carries its job's number in the high bits, and only grows. So nothing is reset
// between jobs, and a late worker can change nothing of a later job.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "cpu/workers/shared_words.h"

enum { MAX_RANGE_CHUNKS = 127 };

// This is the shared state of a home range. Only its owner touches it until the phase's tail.
struct RangeProgress {
    _Alignas(SHARING_BYTES) long long num_claimed;
    long long marks[MAX_RANGE_CHUNKS];
};

// This is a worker's private view of a phase. All workers make the same cuts.
struct Chunks {
    struct RangeProgress* ranges;
    long long job_number;
    int num_rows;
    int num_ranges;
    int chunks_per_range;
    int offsets[MAX_RANGE_CHUNKS + 1];  // of each chunk's first row within its range

    int home_range;
    int ranges_claimed;   // So many ranges, from the home range on, have no chunk left to claim.
    int chunks_finished;  // So many chunks, from the first on, are known to be finished.
};

struct Chunk {
    int first_row;
    int end_row;
    long long* mark;
};

#pragma GCC visibility push(hidden)

// Cuts a phase whose weights take `nbytes`. `ranges` has an entry for each worker.
void cut_chunks(struct Chunks* chunks, struct RangeProgress* ranges, int num_workers, int worker,
                long long job_number, int num_rows, size_t nbytes);

// Returns the rows of this worker's home range, with no mark.
struct Chunk home_rows(const struct Chunks* chunks);

// Claims a chunk that nobody has begun. Returns false if there is none.
bool claim_new_chunk(struct Chunks* chunks, struct Chunk* chunk);

// Claims an unfinished chunk to compute it again. Of the workers that have lost patience `round`
// times, only one gets each chunk. Returns false if there is none.
bool claim_overdue_chunk(const struct Chunks* chunks, int round, struct Chunk* chunk);

// Records that a chunk's results are written. Returns true for only one of the workers that wrote
// them, which then counts the chunk.
bool mark_chunk_written(const struct Chunks* chunks, struct Chunk chunk);

void mark_chunk_finished(const struct Chunks* chunks, struct Chunk chunk);

bool all_chunks_finished(struct Chunks* chunks);

#pragma GCC visibility pop
