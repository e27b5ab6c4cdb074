// A parallel for, in which the calling thread works too.
#pragma once
#include "cpu/integers.h"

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
