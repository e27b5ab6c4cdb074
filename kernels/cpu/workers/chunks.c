#include "cpu/workers/chunks.h"

#include "cpu/integers.h"

enum {
    // Each new stream of weights loses over half a microsecond to the RAM's latency. A core reads
    // the smallest chunk in 2 to 6 microseconds, which is about the length of a phase's tail.
    MIN_CHUNK_BYTES = 24 << 10,
    MAX_CHUNK_BYTES = 512 << 10,
    // Between these limits, a chunk is this fraction of what is left of its range.
    SHRINK_DIVISOR = 2,
    // A very long range has this many chunks of the largest size. The rest are for its end.
    MAX_LARGEST_CHUNKS = 100,
    // The widest kernels take two rows at a time, so cuts fall on even rows.
    CUT_ROWS = 2,
};

// These are the low bits of a mark. Lower values are the last round in which the chunk was overdue.
enum { STATE_BITS = 16, FINISHED = (1 << STATE_BITS) - 1, WRITTEN = FINISHED - 1 };

static long long tagged(const struct Chunks* chunks, int state) {
    return chunks->job_number << STATE_BITS | state;
}

static int round_up_to_cut(int rows) {
    return (rows + CUT_ROWS - 1) / CUT_ROWS * CUT_ROWS;
}

void cut_chunks(struct Chunks* chunks, struct RangeProgress* ranges, int num_workers, int worker,
                long long job_number, int num_rows, size_t nbytes) {
    chunks->ranges = ranges;
    chunks->job_number = job_number;
    chunks->num_rows = num_rows;
    chunks->num_ranges = min_int(num_workers, round_up_to_cut(num_rows) / CUT_ROWS);
    chunks->chunks_per_range = 0;
    chunks->ranges_claimed = 0;
    chunks->chunks_finished = 0;
    if (num_rows == 0) {
        return;
    }
    chunks->home_range = worker % chunks->num_ranges;

    const int range_rows =
        round_up_to_cut((num_rows + chunks->num_ranges - 1) / chunks->num_ranges);
    const int mean_row_bytes = (int)(nbytes / num_rows);
    const int min_rows = max_int(MIN_CHUNK_BYTES / mean_row_bytes, 1);
    const int max_rows = max_int(MAX_CHUNK_BYTES / mean_row_bytes, range_rows / MAX_LARGEST_CHUNKS);

    int offset = 0;
    do {
        chunks->offsets[chunks->chunks_per_range++] = offset;
        const int share = (range_rows - offset) / SHRINK_DIVISOR;
        offset += round_up_to_cut(max_int(min_int(share, max_rows), min_rows));
        // A remainder of at most half the smallest chunk joins the last one.
    } while (range_rows - offset > min_rows / 2 && chunks->chunks_per_range < MAX_RANGE_CHUNKS);
    chunks->offsets[chunks->chunks_per_range] = range_rows;
}

static int range_start(const struct Chunks* chunks, int range) {
    const int row = (int)((long long)chunks->num_rows * range / chunks->num_ranges);
    return min_int(round_up_to_cut(row), chunks->num_rows);
}

struct Chunk home_rows(const struct Chunks* chunks) {
    if (chunks->num_rows == 0) {
        return (struct Chunk){0};
    }
    return (struct Chunk){
        .first_row = range_start(chunks, chunks->home_range),
        .end_row = range_start(chunks, chunks->home_range + 1),
    };
}

// Ranges differ slightly in length, so the last chunk of one may be empty.
static struct Chunk chunk_at(const struct Chunks* chunks, int range, int index) {
    const int start = range_start(chunks, range);
    const int end = range_start(chunks, range + 1);
    return (struct Chunk){
        .first_row = start + chunks->offsets[index],
        .end_row = min_int(start + chunks->offsets[index + 1], end),
        .mark = &chunks->ranges[range].marks[index],
    };
}

// Returns the index of the range's next chunk, or -1 if all are claimed or a later job has begun.
static int claim_in_range(const struct Chunks* chunks, int range) {
    long long* num_claimed = &chunks->ranges[range].num_claimed;
    const long long none_claimed = tagged(chunks, 0);
    while (true) {
        const long long seen = load_word(num_claimed);
        if (seen >= tagged(chunks, chunks->chunks_per_range)) {
            return -1;
        }
        const int index = seen < none_claimed ? 0 : (int)(seen - none_claimed);
        if (replace_word(num_claimed, seen, tagged(chunks, index + 1))) {
            return index;
        }
    }
}

bool claim_new_chunk(struct Chunks* chunks, struct Chunk* chunk) {
    // The next ranges come first. They tend to be of the same expert, whose inputs are at hand.
    for (; chunks->ranges_claimed < chunks->num_ranges; chunks->ranges_claimed++) {
        const int range = (chunks->home_range + chunks->ranges_claimed) % chunks->num_ranges;
        const int index = claim_in_range(chunks, range);
        if (index >= 0) {
            *chunk = chunk_at(chunks, range, index);
            return true;
        }
    }
    return false;
}

bool claim_overdue_chunk(const struct Chunks* chunks, int round, struct Chunk* chunk) {
    const long long claim = tagged(chunks, min_int(round, WRITTEN - 1));
    for (int range = 0; range < chunks->num_ranges; range++) {
        for (int index = 0; index < chunks->chunks_per_range; index++) {
            long long* mark = &chunks->ranges[range].marks[index];
            if (load_word(mark) == tagged(chunks, WRITTEN)) {
                // Its worker was descheduled while it counted the chunk.
                raise_word(mark, tagged(chunks, FINISHED));
            } else if (raise_word(mark, claim)) {
                *chunk = chunk_at(chunks, range, index);
                return true;
            }
        }
    }
    return false;
}

bool mark_chunk_written(const struct Chunks* chunks, struct Chunk chunk) {
    return raise_word(chunk.mark, tagged(chunks, WRITTEN));
}

void mark_chunk_finished(const struct Chunks* chunks, struct Chunk chunk) {
    raise_word(chunk.mark, tagged(chunks, FINISHED));
}

bool all_chunks_finished(struct Chunks* chunks) {
    if (chunks->num_rows == 0) {
        return true;
    }
    int index = chunks->chunks_finished % chunks->chunks_per_range;
    int range = chunks->chunks_finished / chunks->chunks_per_range;
    for (; range < chunks->num_ranges; range++) {
        for (; index < chunks->chunks_per_range; index++) {
            if (load_word(&chunks->ranges[range].marks[index]) != tagged(chunks, FINISHED)) {
                return false;
            }
            chunks->chunks_finished++;
        }
        index = 0;
    }
    return true;
}
