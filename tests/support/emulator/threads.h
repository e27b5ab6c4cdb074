// Models CUDA's threads on one CPU thread. Blocks run in turn, and each of a block's threads is a
// fiber. A warp runs until it blocks, so warps drift as far apart as their barriers allow.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

struct Dim3 {
    unsigned x;
    unsigned y;
    unsigned z;
};

static Dim3 threadIdx;
static Dim3 blockIdx;
static Dim3 gridDim;

struct Barrier {
    int waiting;
    int generation;  // how many times it has opened
};

struct Fiber {
    jmp_buf resume_point;
    ucontext_t first_context;
    Barrier* barrier;  // the one at which it last waited
    int generation;    // that barrier's, at the time
    bool started;
    bool ended;
    alignas(16) char stack[1 << 16];
};

static Fiber fibers[1024];
static jmp_buf scheduler;
static Barrier block_barrier;
static Barrier warp_barriers[32];
static int live_threads;
static void (*kernel_body)();

static void open_barrier(Barrier& barrier) {
    barrier.waiting = 0;
    barrier.generation++;
}

// Returns once `count` threads have arrived at the barrier. Until then other fibers run.
__attribute__((noinline)) static void wait_at(Barrier& barrier, int count) {
    barrier.waiting++;
    if (barrier.waiting == count) {
        open_barrier(barrier);
        return;
    }
    Fiber& fiber = fibers[threadIdx.x];
    fiber.barrier = &barrier;
    fiber.generation = barrier.generation;
    if (_setjmp(fiber.resume_point) == 0) {
        _longjmp(scheduler, 1);
    }
}

static void fiber_main() {
    kernel_body();
    fibers[threadIdx.x].ended = true;
    // As on a GPU, __syncthreads does not wait for threads that have returned.
    live_threads--;
    if (live_threads == block_barrier.waiting) {
        open_barrier(block_barrier);
    }
    _longjmp(scheduler, 1);
}

// Runs a thread until it waits or ends. Returns false if it could not run at all.
__attribute__((noinline)) static bool resume(int thread) {
    Fiber& fiber = fibers[thread];
    if (fiber.ended) {
        return false;
    }
    if (fiber.started && fiber.barrier->generation == fiber.generation) {
        return false;
    }
    threadIdx.x = thread;
    if (_setjmp(scheduler) != 0) {
        return true;
    }
    if (fiber.started) {
        _longjmp(fiber.resume_point, 1);
    }

    fiber.started = true;
    getcontext(&fiber.first_context);
    fiber.first_context.uc_stack.ss_sp = fiber.stack;
    fiber.first_context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&fiber.first_context, fiber_main, 0);
    setcontext(&fiber.first_context);
    abort();
}

// Runs a warp until none of its lanes can go on. Returns whether any of them ran.
static bool run_warp(int first_thread) {
    bool any_ran = false;
    while (true) {
        bool progressed = false;
        for (int lane = 0; lane < 32; lane++) {
            progressed |= resume(first_thread + lane);
        }
        if (!progressed) {
            return any_ran;
        }
        any_ran = true;
    }
}

// Runs a block to its end. Returns false if it deadlocks.
static bool run_block(int threads) {
    for (int i = 0; i < threads; i++) {
        fibers[i].started = false;
        fibers[i].ended = false;
    }
    live_threads = threads;
    while (live_threads > 0) {
        bool any_ran = false;
        for (int first_thread = 0; first_thread < threads; first_thread += 32) {
            any_ran |= run_warp(first_thread);
        }
        if (!any_ran) {
            return false;
        }
    }
    return true;
}

static void __syncwarp() {
    wait_at(warp_barriers[threadIdx.x / 32], 32);
}

static void __syncthreads() {
    wait_at(block_barrier, live_threads);
}

// Returns the values of all the warp's lanes. Two arrays alternate, so one barrier is enough.
template <class T>
static const T* warp_gather(const T& value) {
    static T arrays[32][2][32];
    const int warp = threadIdx.x / 32;
    T* values = arrays[warp][warp_barriers[warp].generation % 2];
    values[threadIdx.x % 32] = value;
    __syncwarp();
    return values;
}

template <class T>
static T __shfl_sync(unsigned, T value, int lane) {
    return warp_gather(value)[lane];
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    const T* values = warp_gather(value);
    return values[(threadIdx.x % 32) ^ lane_mask];
}

static unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = warp_gather(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) {
        bits |= (unsigned)votes[lane] << lane;
    }
    return bits;
}

static int __syncthreads_count(int vote) {
    static int votes;
    if (vote != 0) {
        votes++;
    }
    __syncthreads();
    const int count = votes;
    __syncthreads();
    votes = 0;
    __syncthreads();
    return count;
}
