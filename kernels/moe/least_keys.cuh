// Finds the least few among a block's keys, in a time that hardly depends on how many are wanted.
//
// The threads' own least keys give a bound, at or below which lie at least so many keys, and seldom
// many more. Only the few threads that have such a key go through their keys again. The block then
// sorts what they have found.
#pragma once
#include "common.cuh"

using u64 = unsigned long long;

constexpr u64 NO_KEY = ~0ull;

__forceinline__ u64 lesser(u64 a, u64 b) {
    return a < b ? a : b;
}

__forceinline__ u64 warp_min(u64 key) {
    #pragma unroll
    for (int offset = WARP_SIZE / 2; offset > 0; offset /= 2) {
        key = lesser(key, __shfl_xor_sync(FULL_MASK, key, offset));
    }
    return key;
}

// Returns the block's least key to every thread. The whole block calls this.
__forceinline__ u64 block_min(u64 key) {
    static_assert(WARPS == WARP_SIZE);
    __shared__ u64 warp_keys[WARPS];
    key = warp_min(key);
    __syncthreads();  // Others may still be reading the last call's keys.
    if (threadIdx.x % WARP_SIZE == 0) {
        warp_keys[threadIdx.x / WARP_SIZE] = key;
    }
    __syncthreads();
    return warp_min(warp_keys[threadIdx.x % WARP_SIZE]);
}

__forceinline__ int count_below(const u64* keys, int num_keys, u64 key) {
    int count = 0;
    #pragma unroll 4
    for (int i = 0; i < num_keys; i++) {
        count += keys[i] < key ? 1 : 0;
    }
    return count;
}

// Returns the n-th least, from 1, of WARP_SIZE keys in shared memory. The whole warp calls this.
__forceinline__ u64 nth_least(const u64* keys, int n) {
    const u64 key = keys[threadIdx.x % WARP_SIZE];
    const bool is_too_low = n > 1 && count_below(keys, WARP_SIZE, key) < n - 1;
    return warp_min(is_too_low ? NO_KEY : key);
}

// The shared memory that all calls of `find_least` use.
struct LeastKeys {
    union {
        u64 by_lane[WARP_SIZE][WARPS + 1];  // The padding avoids bank conflicts.
        u64 candidates[THREADS];
    };

    u64 lane_bounds[WARP_SIZE];
    u64 bound;
    int num_candidates;
    u64 sorted[THREADS / 2];
};

__forceinline__ LeastKeys& least_keys() {
    __shared__ LeastKeys shared;
    return shared;
}

// Sets `shared.bound`. If a lane's threads have `depth` keys up to some bound, then enough such
// lanes have `count`. Lanes do better than warps, as neighbouring keys are often alike.
inline __attribute__((noinline)) void find_bound(int count, u64 own_least) {
    static_assert(WARPS == WARP_SIZE);
    LeastKeys& shared = least_keys();
    const int warp = threadIdx.x / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    const int depth = ceil_div(count, WARP_SIZE);
    shared.by_lane[lane][warp] = own_least;
    __syncthreads();
    const u64 lane_bound = nth_least(shared.by_lane[warp], depth);
    if (lane == 0) {
        shared.lane_bounds[warp] = lane_bound;
    }
    __syncthreads();
    if (warp == 0) {
        const u64 bound = nth_least(shared.lane_bounds, ceil_div(count, depth));
        if (lane == 0) {
            shared.bound = bound;
            shared.num_candidates = 0;
        }
    }
    __syncthreads();
}

// Returns the block's `count` least keys in order, padded with NO_KEY. They last until the next
// call. The whole block calls this, with a count from 1 to THREADS / 2.
//
// `for_each_key(visit)` gives this thread's keys, of which `own_least` is the least, or NO_KEY if
// it has none. No two of the block's keys are equal.
template <class ForEachKey>
__forceinline__ const u64* find_least(int count, u64 own_least, ForEachKey for_each_key) {
    LeastKeys& shared = least_keys();
    find_bound(count, own_least);
    u64 bound = shared.bound;
    #pragma unroll 1
    while (true) {
        if (own_least <= bound && own_least != NO_KEY) {
            for_each_key([&](u64 key) {
                const int index = key <= bound ? atomicAdd(&shared.num_candidates, 1) : THREADS;
                if (index < THREADS) {
                    shared.candidates[index] = key;
                }
            });
        }
        __syncthreads();

        const int num_found = shared.num_candidates;
        const int num_kept = min(num_found, THREADS);
        if (threadIdx.x < num_kept) {
            const u64 key = shared.candidates[threadIdx.x];
            const int rank = count_below(shared.candidates, num_kept, key);
            if (rank < count) {
                shared.sorted[rank] = key;
            }
        } else if (threadIdx.x < count) {
            shared.sorted[threadIdx.x] = NO_KEY;
        }
        __syncthreads();
        if (num_kept == num_found) {
            return shared.sorted;
        }

        // Some candidates found no room, but the others give a lower bound to try.
        bound = shared.sorted[count - 1];
        if (threadIdx.x == 0) {
            shared.num_candidates = 0;
        }
        __syncthreads();
    }
}
