// Finds the k largest of many unsigned keys exactly, with a whole block. Of equal keys, the earlier
// ones win. Every thread must call these functions. `key_at(i)` returns key i.
#pragma once
#include "common.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 32 / DIGIT_BITS;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int LANE_BINS = BINS / WARP_SIZE;

struct SelectScratch {
    int histograms[DIGITS][BINS];
    u32 warp_totals[WARP_SIZE];
};

// The k largest keys are those above `key`, and the first `ties` that equal it.
struct Threshold {
    u32 key;
    int ties;
};

// Returns the sum over the warp's lanes up to and including this one.
__forceinline__ u32 warp_prefix_sum(u32 value) {
    const int lane = threadIdx.x % WARP_SIZE;
    #pragma unroll
    for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const u32 earlier = __shfl_sync(FULL_MASK, value, max(lane - offset, 0));
        value += lane >= offset ? earlier : 0;
    }
    return value;
}

// Finds the bin of the `rank`-th largest key, and makes `rank` count within that bin. Each warp
// does this for itself, which saves a barrier.
__forceinline__ int find_bin(const int* histogram, int& rank) {
    const int top_bin = BINS - 1 - threadIdx.x % WARP_SIZE * LANE_BINS;
    int counts[LANE_BINS];
    int lane_count = 0;
    #pragma unroll
    for (int i = 0; i < LANE_BINS; i++) {
        counts[i] = histogram[top_bin - i];
        lane_count += counts[i];
    }
    const int reached = warp_prefix_sum(lane_count);
    const int owner = __ffs(__ballot_sync(FULL_MASK, reached >= rank)) - 1;

    int bin = top_bin;
    int remaining = rank - (reached - lane_count);
    #pragma unroll
    for (int i = 0; i < LANE_BINS - 1; i++) {
        if (bin == top_bin - i && remaining > counts[i]) {
            remaining -= counts[i];
            bin--;
        }
    }
    rank = __shfl_sync(FULL_MASK, remaining, owner);
    return __shfl_sync(FULL_MASK, bin, owner);
}

// This is a radix select, from the top digit down. There must be at least k keys. It starts with a
// barrier before it reads them.
template <class KeyAt>
__forceinline__ Threshold find_threshold(SelectScratch& scratch, int count, int k, KeyAt key_at) {
    for (int i = threadIdx.x; i < DIGITS * BINS; i += THREADS) {
        scratch.histograms[i / BINS][i % BINS] = 0;
    }
    __syncthreads();

    u32 prefix = 0;
    u32 prefix_mask = 0;
    int rank = k;
    #pragma unroll 1
    for (int digit = 0; digit < DIGITS; digit++) {
        const int shift = 32 - DIGIT_BITS * (digit + 1);
        #pragma unroll 4
        for (int i = threadIdx.x; i < count; i += THREADS) {
            const u32 key = key_at(i);
            if ((key & prefix_mask) == prefix) {
                atomicAdd(&scratch.histograms[digit][(key >> shift) % BINS], 1);
            }
        }
        __syncthreads();
        prefix |= (u32)find_bin(scratch.histograms[digit], rank) << shift;
        prefix_mask |= (u32)(BINS - 1) << shift;
    }
    return {prefix, rank};
}

// Calls `emit(place, i)` for each key i within the threshold, where the places count those keys in
// order. Returns their number. It emits only after a barrier, and ends with another.
template <class KeyAt, class Emit>
__forceinline__ int compact(SelectScratch& scratch, int count, Threshold threshold, KeyAt key_at,
                            Emit emit) {
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    int total_above = 0;
    int total_ties = 0;
    for (int round_first = 0; round_first < count; round_first += THREADS * WARP_SIZE) {
        // A warp reads 32 consecutive keys at a time, and lane i keeps the votes on the i-th run.
        const int warp_first = round_first + warp * WARP_SIZE * WARP_SIZE;
        u32 is_above = 0;
        u32 is_tie = 0;
        if (warp_first < count) {
            u32 keys[WARP_SIZE];
            #pragma unroll
            for (int run = 0; run < WARP_SIZE; run++) {
                keys[run] = key_at(min(warp_first + run * WARP_SIZE + lane, count - 1));
            }
            #pragma unroll
            for (int run = 0; run < WARP_SIZE; run++) {
                const u32 above_votes = __ballot_sync(FULL_MASK, keys[run] > threshold.key);
                const u32 tie_votes = __ballot_sync(FULL_MASK, keys[run] == threshold.key);
                is_above = run == lane ? above_votes : is_above;
                is_tie = run == lane ? tie_votes : is_tie;
            }
        }
        const int lane_first = warp_first + lane * WARP_SIZE;
        const int lane_keys = max(count - lane_first, 0);
        const u32 exists = lane_keys < WARP_SIZE ? (1u << lane_keys) - 1 : FULL_MASK;
        is_above &= exists;
        is_tie &= exists;

        // Both counts go through one prefix sum, as the halves of a word.
        const u32 counts = __popc(is_above) | __popc(is_tie) << 16;
        const u32 in_warp = warp_prefix_sum(counts);
        if (lane == WARP_SIZE - 1) {
            scratch.warp_totals[warp] = in_warp;
        }
        __syncthreads();
        const u32 warp_total = lane < WARPS ? scratch.warp_totals[lane] : 0;
        const u32 in_block = warp_prefix_sum(warp_total);
        const u32 before = __shfl_sync(FULL_MASK, in_block - warp_total, warp) + in_warp - counts;
        const u32 round_total = __shfl_sync(FULL_MASK, in_block, WARP_SIZE - 1);

        int ties = total_ties + (before >> 16);
        int place = total_above + (before & 0xffff) + min(ties, threshold.ties);
        for (u32 left = is_above | is_tie; left != 0; left &= left - 1) {
            const int bit = __ffs(left) - 1;
            const bool ties_here = (is_tie >> bit) & 1;
            if (!ties_here || ties < threshold.ties) {
                emit(place, lane_first + bit);
                place++;
            }
            ties += ties_here;
        }
        total_above += round_total & 0xffff;
        total_ties += round_total >> 16;
        __syncthreads();
    }
    return total_above + min(total_ties, threshold.ties);
}
