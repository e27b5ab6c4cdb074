// Is the life of a worker: it polls for a job, takes it through its phases, and sleeps when idle.
#include "cpu/workers/compute.h"
#include "cpu/workers/pool.h"
#include "cpu/workers/results.h"

enum {
    // Workers go on spinning for this long after a pass, which covers the gap between two tokens.
    LINGER_NS = 5000000,
    // A chunk is overdue once a worker has been idle for twice its own longest chunk, within these
    // limits. Computing chunks twice any sooner would take RAM bandwidth from the first attempt.
    MIN_PATIENCE_NS = 25000,
    MAX_PATIENCE_NS = 1000000,
    // The worker that finished the last chunk has this long to publish `done` before all others
    // try.
    PUBLISH_GRACE_NS = 2000,

    CACHE_LINE_BYTES = 64,
    PREFETCH_BYTES_PER_POLL = 8 * CACHE_LINE_BYTES,
    MAX_PREFETCH_BYTES = 128 << 10,  // This fits the L2 cache of any recent core.
    PREFETCH_TO_L2 = 2,
};

enum PhaseEnd {
    JOB_ENDED,  // It was withdrawn, or other workers have published it.
    // All chunks were finished once this worker had none left. The last to finish always gets this.
    FINISHED_LAST,
    FINISHED_BY_OTHERS,
};

struct PhaseRun {
    enum Phase phase;
    struct Chunks chunks;
    long long longest_chunk_ns;
    struct WeightSpan next_weights;  // These are prefetched while the worker waits.
};

static void prepare_phase(const struct Worker* worker, enum Phase phase, struct PhaseRun* run) {
    const struct WorkerPool* pool = worker->pool;
    const struct JobCopy* copy = &worker->copy;
    run->phase = phase;
    run->longest_chunk_ns = 0;
    run->next_weights = (struct WeightSpan){0};
    cut_chunks(&run->chunks, pool->ranges[phase], pool->num_workers, worker->index, copy->number,
               phase_rows(copy, phase), phase_bytes(copy, phase));
}

static void count_chunk(struct Worker* worker, const struct RowsCost* cost) {
    if (worker->copy.job.is_untimed) {
        return;
    }
    for (int matrix = 0; matrix < JOB_MATRIX_COUNT; matrix++) {
        if (cost->weight_bytes[matrix] > 0) {
            const int type = worker->copy.job.matrices[matrix].type;
            add_to_counter(&worker->counters.busy_ns[type], cost->busy_ns[matrix]);
            add_to_counter(&worker->counters.weight_bytes[type], cost->weight_bytes[matrix]);
        }
    }
}

// Returns false if the job has ended.
static bool run_chunk(struct Worker* worker, struct PhaseRun* run, struct Chunk chunk) {
    const long long start_ns = monotonic_ns();
    struct RowsCost cost = {.clock_ns = start_ns};
    if (!compute_chunk(worker, run->phase, chunk, &cost)) {
        return false;
    }
    if (mark_chunk_written(&run->chunks, chunk)) {
        count_chunk(worker, &cost);
        mark_chunk_finished(&run->chunks, chunk);
    }
    if (cost.clock_ns - start_ns > run->longest_chunk_ns) {
        run->longest_chunk_ns = cost.clock_ns - start_ns;
    }
    return true;
}

static long long patience_ns(const struct PhaseRun* run) {
    const long long patience = MIN_PATIENCE_NS + 2 * run->longest_chunk_ns;
    return patience < MAX_PATIENCE_NS ? patience : MAX_PATIENCE_NS;
}

// Spends the time between two polls. `*prefetched` counts the bytes of `weights` asked for so far.
static void prefetch_or_pause(struct WeightSpan weights, size_t* prefetched) {
    const size_t end = *prefetched + PREFETCH_BYTES_PER_POLL;
    if (end > weights.nbytes || end > MAX_PREFETCH_BYTES) {
        pause_polling();
        return;
    }
    for (; *prefetched < end; *prefetched += CACHE_LINE_BYTES) {
        __builtin_prefetch(weights.data + *prefetched, 0, PREFETCH_TO_L2);
    }
}

// Waits for the chunks that others have claimed, and computes those that become overdue.
static enum PhaseEnd await_other_chunks(struct Worker* worker, struct PhaseRun* run) {
    long long deadline_ns = monotonic_ns() + patience_ns(run);
    size_t prefetched = 0;
    int round = 0;
    while (job_is_wanted(worker)) {
        if (monotonic_ns() < deadline_ns) {
            prefetch_or_pause(run->next_weights, &prefetched);
            if (all_chunks_finished(&run->chunks)) {
                return FINISHED_BY_OTHERS;
            }
            continue;
        }

        round++;
        struct Chunk chunk;
        while (claim_overdue_chunk(&run->chunks, round, &chunk)) {
            if (!run_chunk(worker, run, chunk)) {
                return JOB_ENDED;
            }
        }
        if (all_chunks_finished(&run->chunks)) {
            return FINISHED_LAST;
        }
        deadline_ns = monotonic_ns() + patience_ns(run);
    }
    return JOB_ENDED;
}

static enum PhaseEnd run_phase(struct Worker* worker, struct PhaseRun* run) {
    forget_inputs(worker);
    struct Chunk chunk;
    while (claim_new_chunk(&run->chunks, &chunk)) {
        if (!run_chunk(worker, run, chunk)) {
            return JOB_ENDED;
        }
    }
    return all_chunks_finished(&run->chunks) ? FINISHED_LAST : await_other_chunks(worker, run);
}

static enum PhaseEnd run_matrices(struct Worker* worker) {
    struct PhaseRun run;
    prepare_phase(worker, MATRICES_PHASE, &run);
    return run_phase(worker, &run);
}

static enum PhaseEnd run_experts(struct Worker* worker) {
    long long* gated = &worker->pool->mailbox->gated;
    struct PhaseRun gate_up;
    struct PhaseRun down;
    prepare_phase(worker, GATE_UP_PHASE, &gate_up);
    prepare_phase(worker, DOWN_PHASE, &down);
    gate_up.next_weights = leading_down_weights(&worker->copy, home_rows(&down.chunks));

    const enum PhaseEnd gate_up_end = run_phase(worker, &gate_up);
    if (gate_up_end == JOB_ENDED) {
        return JOB_ENDED;
    }
    // The workers that waited go straight on, and do not queue for this word's cache line.
    if (gate_up_end == FINISHED_LAST) {
        publish_results(worker, gated);
    }
    const enum PhaseEnd down_end = run_phase(worker, &down);
    // The worker that should have published it may have been descheduled.
    publish_results(worker, gated);
    return down_end;
}

// Counts the job, unless another worker has.
static void count_job(struct Worker* worker) {
    struct WorkerPool* pool = worker->pool;
    if (worker->copy.job.is_untimed || !raise_word(&pool->last_counted_job, worker->copy.number)) {
        return;
    }
    // This worker may have come late. The one that chose the buffer had the job's first results.
    long long start_ns = worker->first_sight_ns;
    if (load_word(&pool->chosen_buffer) / RESULT_BUFFERS == worker->copy.number) {
        const long long chooser_ns = load_word(&pool->chooser_first_sight_ns);
        start_ns = chooser_ns < start_ns ? chooser_ns : start_ns;
    }
    add_to_counter(&worker->counters.job_ns, monotonic_ns() - start_ns);
    add_to_counter(&worker->counters.jobs, 1);
}

static void run_job(struct Worker* worker, long long number) {
    struct Mailbox* mailbox = worker->pool->mailbox;
    worker->first_sight_ns = monotonic_ns();
    worker->buffer = -1;
    if (!copy_job(mailbox, number, &worker->copy)) {
        return;
    }
    const bool is_matrices = worker->copy.job.kind == JOB_MATRICES;
    const enum PhaseEnd end = is_matrices ? run_matrices(worker) : run_experts(worker);

    if (end == FINISHED_BY_OTHERS) {
        const long long deadline_ns = monotonic_ns() + PUBLISH_GRACE_NS;
        while (job_is_wanted(worker) && monotonic_ns() < deadline_ns) {
            pause_polling();
        }
    }
    count_job(worker);
    if (end != JOB_ENDED) {
        publish_results(worker, &mailbox->done);
    }
}

void workers_serve(struct WorkerPool* pool, int index) {
    const struct Mailbox* mailbox = pool->mailbox;
    long long last_job = 0;
    long long passes_lingered = 0;  // The linger's deadline is set for the end of this many passes.
    long long linger_end_ns = 0;

    while (!load_word(&pool->is_stopping)) {
        const long long posted = load_word(&mailbox->posted);
        if (posted > last_job) {
            last_job = posted;
            run_job(&pool->workers[index], posted);
            continue;
        }

        const long long passes_begun = load_word(&pool->passes_begun);
        if (load_word(&mailbox->passes_ended) >= passes_begun) {
            if (passes_lingered != passes_begun) {
                passes_lingered = passes_begun;
                linger_end_ns = monotonic_ns() + LINGER_NS;
            } else if (monotonic_ns() >= linger_end_ns) {
                sleep_until_next_pass(pool, passes_begun);
            }
        }
        pause_polling();
    }
}
