// A parallel for, in which the calling thread works too.
#pragma once

typedef struct ThreadPool ThreadPool;
typedef void ItemFunction(const void* args, int item);

// Starts `num_threads - 1` workers. Returns NULL if the system refuses.
ThreadPool* thread_pool_open(int num_threads);

// Ends the workers and frees the pool, which must be idle.
void thread_pool_close(ThreadPool* pool);

// Calls function(args, item) for each item, in any order and on any of the threads. It blocks until
// all are done. Only one thread at a time may call it on a pool. With a NULL pool, the caller works
// alone.
void parallel_for(ThreadPool* pool, int num_items, ItemFunction* function, const void* args);

static inline int min_int(int a, int b) {
    return a < b ? a : b;
}

static inline int max_int(int a, int b) {
    return a > b ? a : b;
}

static inline int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}
