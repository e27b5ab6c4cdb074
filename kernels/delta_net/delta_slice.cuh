// Keeps a slice of a head's state in registers, for the recurrent form.
//
// A state's columns are independent, so a block (x) takes SLICE_COLUMNS of them, and a warp takes
// eight. A lane has two columns, at four of every 32 key dimensions.
#pragma once
#include "delta_net/delta.cuh"

constexpr int SLICE_COLUMNS = 8 * WARPS;
constexpr int HEAD_SLICES = VALUE_DIM / SLICE_COLUMNS;

struct StateSlice {
    static constexpr int LANE_DIMS = KEY_DIM / 8;
    float2 cells[LANE_DIMS];

    static __forceinline__ int head() {
        return blockIdx.x / HEAD_SLICES;
    }

    static __forceinline__ int block_column() {
        return blockIdx.x % HEAD_SLICES * SLICE_COLUMNS;
    }

    static __forceinline__ int lane_column() {
        return block_column() + threadIdx.x / WARP_SIZE * 8 + threadIdx.x % 4 * 2;
    }

    // Returns the key dimension of cells[i].
    static __forceinline__ int key_dim(int i) {
        return i / 4 * 32 + threadIdx.x % WARP_SIZE / 4 * 4 + i % 4;
    }

    __forceinline__ void load(const RecurrentState& state) {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            cells[i] = *(const float2*)&state.ssm[head()][key_dim(i)][lane_column()];
        }
    }

    __forceinline__ void store(RecurrentState& state) const {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            *(float2*)&state.ssm[head()][key_dim(i)][lane_column()] = cells[i];
        }
    }

    __forceinline__ void scale(float factor) {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            cells[i].x *= factor;
            cells[i].y *= factor;
        }
    }

    // Adds the outer product of a key and a delta.
    __forceinline__ void add(const float (&k)[LANE_DIMS], float2 delta) {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            cells[i].x += k[i] * delta.x;
            cells[i].y += k[i] * delta.y;
        }
    }

    // Adds a node's update, decayed as far as the descendant that has this `log_decay`.
    __forceinline__ void add(const HeadUpdate& update, float log_decay) {
        float k[LANE_DIMS];
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            k[i] = update.key[key_dim(i)];
        }
        const float decay = expf(log_decay - update.log_decay);
        const float x = decay * update.delta[lane_column()];
        const float y = decay * update.delta[lane_column() + 1];
        add(k, make_float2(x, y));
    }

    // Returns the lane's two columns of a query or key times the state. The whole warp calls this.
    __forceinline__ float2 read(const float (&vector)[LANE_DIMS]) const {
        float2 sum = make_float2(0.f, 0.f);
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            sum.x += vector[i] * cells[i].x;
            sum.y += vector[i] * cells[i].y;
        }
        #pragma unroll
        for (int offset = 4; offset < WARP_SIZE; offset *= 2) {
            sum.x += __shfl_xor_sync(FULL_MASK, sum.x, offset);
            sum.y += __shfl_xor_sync(FULL_MASK, sum.y, offset);
        }
        return sum;
    }
};
