// A head's memory in registers. Its columns are independent, so a block takes SLICE of them and a warp eight.
// A lane has two columns, at four of every 32 keys.
#pragma once
#include "delta_net/delta.cuh"

constexpr int SLICE = 8 * WARPS, SLICES = VALUE_DIM / SLICE;

struct Slice {
    static constexpr int KEYS = KEY_DIM / 8;
    float2 cells[KEYS];

    static __forceinline__ int head() { return blockIdx.x / SLICES; }
    static __forceinline__ int first_column() { return blockIdx.x % SLICES * SLICE; }
    static __forceinline__ int column() { return first_column() + threadIdx.x / 32 * 8 + threadIdx.x % 4 * 2; }
    static __forceinline__ int key(int i) { return i / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i % 4; }

    __forceinline__ void load(const RecurrentState& state) {
        UNROLL for (int i = 0; i < KEYS; i++) cells[i] = *(const float2*)&state.memory[head()][key(i)][column()];
    }

    __forceinline__ void store(RecurrentState& state) const {
        UNROLL for (int i = 0; i < KEYS; i++) *(float2*)&state.memory[head()][key(i)][column()] = cells[i];
    }

    __forceinline__ void scale(float factor) {
        UNROLL for (int i = 0; i < KEYS; i++) cells[i].x *= factor, cells[i].y *= factor;
    }

    __forceinline__ void add(const float (&k)[KEYS], float2 u) {
        UNROLL for (int i = 0; i < KEYS; i++) cells[i].x += k[i] * u.x, cells[i].y += k[i] * u.y;
    }

    // What a node added, as it stands at the descendant that has this log.
    __forceinline__ void add(const Addition& node, float log) {
        float k[KEYS];
        UNROLL for (int i = 0; i < KEYS; i++) k[i] = node.key[key(i)];
        const float share = expf(log - node.log);
        add(k, make_float2(share * node.correction[column()], share * node.correction[column() + 1]));
    }

    __forceinline__ float2 read(const float (&k)[KEYS]) const {
        float2 sum = make_float2(0.f, 0.f);
        UNROLL for (int i = 0; i < KEYS; i++) sum.x += k[i] * cells[i].x, sum.y += k[i] * cells[i].y;
        UNROLL for (int i = 4; i < 32; i *= 2)
            sum.x += __shfl_xor_sync(FULL_MASK, sum.x, i), sum.y += __shfl_xor_sync(FULL_MASK, sum.y, i);
        return sum;
    }
};
