// What all of the C library's threads need of the system: a start, CPUs and clocks.
#pragma once
#include <pthread.h>
#include <time.h>

static inline long long timespec_ns(struct timespec time) {
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static inline long long read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return timespec_ns(now);
}

static inline long long monotonic_ns(void) {
    return read_clock_ns(CLOCK_MONOTONIC);
}

#pragma GCC visibility push(hidden)

// Starts a thread that leaves all signals to the program's own threads. Returns 0 or an errno.
int start_thread(pthread_t* thread, const char* name, void* (*run)(void*), void* argument);

// Holds a thread to these CPUs, if there are any. A sandbox may refuse, which changes no result.
void hold_to_cpus(pthread_t thread, const int* cpus, int num_cpus);

#pragma GCC visibility pop
