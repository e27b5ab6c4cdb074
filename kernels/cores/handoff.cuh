// The GPU's side of the mailbox: it posts a job, waits for the cores, and reads their results.
#pragma once
#include "common.cuh"
#include "cores/mailbox.h"

// Running totals, which end_pass.cu copies to the host after each pass.
struct HandoffTotals {
    long long link_bytes;  // of the experts that kernels fetched while the cores took part
    long long link_ns;     // that those fetches took
    long long core_expert_bytes;
    long long late_passes;
};

// The GPU's own notes on the hand-off, in VRAM. They start as zeros.
struct Handoff {
    HandoffTotals totals;
    long long job;  // the number of the latest one
    int is_late;    // A wait has run out, so the GPU does the rest of this pass alone.

    // The other fields describe the current layer's experts.
    int num_pairs;       // in the job; 0 if there is no job
    int first_down_row;  // as in the job
    int borrowed_pitch;  // the bytes between two experts' borrowed rows of down
    long long layer_link_bytes;
    long long layer_core_bytes;
    long long started_ns;
    long long fetched_ns;      // when the last block had fetched its bytes
    u16 pairs[MAX_JOB_PAIRS];  // for each of the job's pairs, its token * top_k + rank
};

// All that a kernel needs to work with the cores. The pointers are null if they take no part.
struct CoreLink {
    Mailbox* mailbox;
    Handoff* handoff;
    long long input_floats;  // These two repeat the mailbox's, which PCIe would be slow to give.
    long long result_floats;
    long long patience_ns;  // the longest that a kernel waits
};

__forceinline__ float* job_inputs(const CoreLink& link) {
    return (float*)(link.mailbox + 1);
}

// Posts the job that the block has written. The whole block calls this.
__forceinline__ void post_job(const CoreLink& link) {
    __syncthreads();
    if (threadIdx.x == 0) {
        link.handoff->job++;
        release_to_host(&link.mailbox->posted, link.handoff->job);
    }
}

// Polls a flag, and returns the job's result buffer. Returns -1 if the cores are late.
__forceinline__ int poll_for_buffer(const CoreLink& link, const long long* flag) {
    constexpr u32 POLL_NS = 200;
    volatile int& is_late = link.handoff->is_late;
    const long long job = link.handoff->job;
    const long long deadline_ns = clock_ns() + link.patience_ns;
    while (!is_late) {
        const long long value = acquire_from_host(flag);
        if (value / RESULT_BUFFERS == job) {
            return value % RESULT_BUFFERS;
        }
        if (clock_ns() >= deadline_ns) {
            is_late = 1;
            release_to_host(&link.mailbox->posted, 0);
        }
        sleep_ns(POLL_NS);
    }
    return -1;
}

// Waits for the mailbox's `gated` or `done`, and returns the job's results. If the cores are late,
// it returns null, and the block must compute its part of the results itself. Blocks need not
// agree on that, as both ways give the same bits. The whole block calls this.
__forceinline__ const float* await_results(const CoreLink& link, const long long* flag) {
    int buffer = -1;
    if (threadIdx.x == 0) {
        buffer = poll_for_buffer(link, flag);
    }
    // A matvec may leave no shared memory free, so the first warp's votes spread the answer.
    buffer = __shfl_sync(FULL_MASK, buffer, 0);
    buffer = __syncthreads_count((int)threadIdx.x <= buffer) - 1;
    if (buffer < 0) {
        return nullptr;
    }
    return job_inputs(link) + link.input_floats + buffer * link.result_floats;
}

// Calls `use(i, *source(i))` for each i below `count`, where the sources are in pinned RAM. A
// thread keeps several reads in flight, as each one takes microseconds. The whole block calls this.
template <class Source, class Use>
__forceinline__ void read_results(int count, Source source, Use use) {
    constexpr int LOADS_IN_FLIGHT = 4;
    for (int first = threadIdx.x; first < count; first += LOADS_IN_FLIGHT * THREADS) {
        float values[LOADS_IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (first + i * THREADS < count) {
                values[i] = load_from_host(source(first + i * THREADS));
            }
        }
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (first + i * THREADS < count) {
                use(first + i * THREADS, values[i]);
            }
        }
    }
}
