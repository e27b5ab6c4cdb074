// Lists some of a block's threads, so that thread i can work for the i-th of them.
#pragma once
#include "common.cuh"

// It lies in shared memory.
struct ThreadList {
    u32 lanes[WARPS];  // a bit for each member
    u16 members[THREADS];

    // Makes it the threads that say so, in order, and returns their number. The whole block calls
    // this, and must have passed a barrier since it last read the list.
    __forceinline__ int assign(bool is_member) {
        const int warp = threadIdx.x / WARP_SIZE;
        const int lane = threadIdx.x % WARP_SIZE;
        const u32 warp_lanes = __ballot_sync(FULL_MASK, is_member);
        if (lane == 0) {
            lanes[warp] = warp_lanes;
        }
        const int count = __syncthreads_count(is_member);
        if (count == 0) {
            return 0;
        }
        if (is_member) {
            int position = __popc(warp_lanes & ((1u << lane) - 1));
            for (int earlier = 0; earlier < warp; earlier++) {
                position += __popc(lanes[earlier]);
            }
            members[position] = threadIdx.x;
        }
        __syncthreads();
        return count;
    }
};
