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
    static constexpr int LANE_DECAYS = CHANNEL_DECAY ? LANE_DIMS : 1;
    // The decays of the lane's cells, or their logs. Cell i has number i % LANE_DECAYS.
    using Decays = float[LANE_DECAYS];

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

    // Picks the lane's values out of a head's HEAD_DECAYS.
    static __forceinline__ void load_decays(Decays& to, const float* from) {
        #pragma unroll
        for (int i = 0; i < LANE_DECAYS; i++) {
            to[i] = from[key_dim(i) % HEAD_DECAYS];
        }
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

    __forceinline__ void scale(const Decays& decays) {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            cells[i].x *= decays[i % LANE_DECAYS];
            cells[i].y *= decays[i % LANE_DECAYS];
        }
    }

    __forceinline__ void scale_by_exp(const Decays& log_decays) {
        Decays decays;
        #pragma unroll
        for (int i = 0; i < LANE_DECAYS; i++) {
            decays[i] = expf(log_decays[i]);
        }
        scale(decays);
    }

    // Adds the outer product of a key and a delta.
    __forceinline__ void add(const float (&k)[LANE_DIMS], float2 delta) {
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            cells[i].x += k[i] * delta.x;
            cells[i].y += k[i] * delta.y;
        }
    }

    // Adds a node's update, decayed as far as the descendant that has these `log_decays`.
    __forceinline__ void add(const HeadUpdate& update, const Decays& log_decays) {
        Decays node_log_decays;
        load_decays(node_log_decays, update.log_decay);
        const float x = update.delta[lane_column()];
        const float y = update.delta[lane_column() + 1];
        #pragma unroll
        for (int i = 0; i < LANE_DIMS; i++) {
            const float k = update.key[key_dim(i)];
            const int index = i % LANE_DECAYS;
            const float decay = expf(log_decays[index] - node_log_decays[index]);
            cells[i].x += k * (decay * x);
            cells[i].y += k * (decay * y);
        }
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
