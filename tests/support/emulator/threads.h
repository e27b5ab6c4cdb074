// CUDA's thread model on one CPU thread: blocks run in turn, and each of a block's threads is a fiber.
// A warp runs until it blocks, so warps drift as far apart as their barriers allow.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, gridDim;

struct Barrier { int waiting, round; };

struct Fiber {
    jmp_buf place;
    ucontext_t start;
    Barrier* barrier;
    int round;
    bool started, ended;
    alignas(16) char stack[1 << 16];
};

static Fiber fibers[1024];
static jmp_buf scheduler;
static Barrier block_barrier, warp_barriers[32];
static int living;
static void (*body)();

static void open(Barrier& b) { b.waiting = 0, b.round++; }

__attribute__((noinline)) static void meet(Barrier& b, int count) {
    if (++b.waiting == count) return open(b);
    Fiber& f = fibers[threadIdx.x];
    f.barrier = &b, f.round = b.round;
    if (!_setjmp(f.place)) _longjmp(scheduler, 1);
}

static void fiber_main() {
    body();
    fibers[threadIdx.x].ended = true;
    if (--living == block_barrier.waiting) open(block_barrier);
    _longjmp(scheduler, 1);
}

__attribute__((noinline)) static bool resume(int thread) {
    Fiber& f = fibers[thread];
    if (f.ended || (f.started && f.barrier->round == f.round)) return false;
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return true;
    if (f.started) _longjmp(f.place, 1);
    f.started = true;
    getcontext(&f.start);
    f.start.uc_stack.ss_sp = f.stack, f.start.uc_stack.ss_size = sizeof f.stack;
    makecontext(&f.start, fiber_main, 0);
    setcontext(&f.start);
    abort();
}

// False if the block deadlocks.
static bool run_block(int threads) {
    for (int i = 0; i < threads; i++) fibers[i].started = fibers[i].ended = false;
    for (living = threads; living;) {
        bool any = false;
        for (int first = 0; first < threads; first += 32)
            for (bool moved = true; moved; any |= moved) {
                moved = false;
                for (int lane = 0; lane < 32; lane++) moved |= resume(first + lane);
            }
        if (!any) return false;
    }
    return true;
}

static void __syncwarp() { meet(warp_barriers[threadIdx.x / 32], 32); }
static void __syncthreads() { meet(block_barrier, living); }

// Shows each lane the values of all. Two sets of boxes alternate, so one barrier is enough.
template <class T>
static const T* exchange(const T& value) {
    static T boxes[32][2][32];
    T* own = boxes[threadIdx.x / 32][warp_barriers[threadIdx.x / 32].round % 2];
    own[threadIdx.x % 32] = value;
    __syncwarp();
    return own;
}

template <class T> static T __shfl_sync(unsigned, T value, int lane) { return exchange(value)[lane]; }
template <class T> static T __shfl_xor_sync(unsigned, T value, int bits) { return exchange(value)[threadIdx.x % 32 ^ bits]; }

static unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)votes[lane] << lane;
    return bits;
}

static int __syncthreads_count(int vote) {
    static int votes;
    votes += vote != 0;
    __syncthreads();
    const int count = votes;
    __syncthreads();
    votes = 0;
    __syncthreads();
    return count;
}
