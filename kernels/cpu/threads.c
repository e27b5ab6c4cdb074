#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "cpu/threads.h"

#include <sched.h>
#include <signal.h>

#include "cpu/integers.h"

int start_thread(pthread_t* thread, const char* name, void* (*run)(void*), void* argument) {
    // The new thread inherits this mask.
    sigset_t all_signals;
    sigset_t callers_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &callers_signals);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &callers_signals, NULL);
    if (!error) {
        pthread_setname_np(*thread, name);
    }
    return error;
}

void hold_to_cpus(pthread_t thread, const int* cpus, int num_cpus) {
    int cpu_limit = 0;
    for (int i = 0; i < num_cpus; i++) {
        cpu_limit = max_int(cpu_limit, cpus[i] + 1);
    }
    cpu_set_t* mask = cpu_limit ? CPU_ALLOC(cpu_limit) : NULL;
    if (mask) {
        const size_t mask_bytes = CPU_ALLOC_SIZE(cpu_limit);
        CPU_ZERO_S(mask_bytes, mask);
        for (int i = 0; i < num_cpus; i++) {
            CPU_SET_S(cpus[i], mask_bytes, mask);
        }
        pthread_setaffinity_np(thread, mask_bytes, mask);
        CPU_FREE(mask);
    }
}
