// Accesses to memory that other threads or the GPU may write at the same time.
//
// The mailbox has plain types, as NVRTC reads it too, so these use the compiler's builtins.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Words with different writers lie this far apart, as the CPU fetches cache lines in pairs.
enum { SHARING_BYTES = 128 };

typedef uint32_t __attribute__((may_alias)) AnyWord32;
typedef uint64_t __attribute__((may_alias)) AnyWord64;

static inline long long load_word(const long long* word) {
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

// Stores `value` if the word still holds `expected`, and returns whether it did.
static inline bool replace_word(long long* word, long long expected, long long value) {
    return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

// Stores `value` if the word holds less, and returns whether it did. So a late worker cannot undo
// what a later job stored.
static inline bool raise_word(long long* word, long long value) {
    for (long long seen = load_word(word); seen < value; seen = load_word(word)) {
        if (replace_word(word, seen, value)) {
            return true;
        }
    }
    return false;
}

// Adds to a counter that only this thread writes.
static inline void add_to_counter(int64_t* counter, int64_t amount) {
    const int64_t total = __atomic_load_n(counter, __ATOMIC_RELAXED) + amount;
    __atomic_store_n(counter, total, __ATOMIC_RELEASE);
}

// Copies whole, aligned 8-byte words. The copy may be torn, unless the job is live afterwards.
static inline void read_shared_words(void* copy, const void* shared, size_t nbytes) {
    for (size_t i = 0; i < nbytes / sizeof(AnyWord64); i++) {
        ((AnyWord64*)copy)[i] = __atomic_load_n((const AnyWord64*)shared + i, __ATOMIC_RELAXED);
    }
}

// Is like read_shared_words, for any number of floats.
static inline void read_shared_floats(float* copy, const float* shared, int count) {
    for (int i = 0; i < count; i++) {
        ((AnyWord32*)copy)[i] = __atomic_load_n((const AnyWord32*)shared + i, __ATOMIC_RELAXED);
    }
}

static inline void write_shared_floats(float* shared, const float* values, int count) {
    for (int i = 0; i < count; i++) {
        __atomic_store_n((AnyWord32*)shared + i, ((const AnyWord32*)values)[i], __ATOMIC_RELAXED);
    }
}

// Keeps the reads above from moving past any later access.
static inline void finish_shared_reads(void) {
    // GCC refuses fences under the thread sanitizer. That only needs both sides to be atomic.
#ifndef __SANITIZE_THREAD__
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
#endif
}

// Tells the core that this is a polling loop.
static inline void pause_polling(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
