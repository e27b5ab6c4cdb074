// Small helpers for all kernels. The host defines each kernel's upper-case parameters, THREADS and
// SHARED_BYTES among them, as constants ahead of its source.
#pragma once
#include "ptx.cuh"
#include "cores/arithmetic.h"

constexpr int WARP_SIZE = 32;
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr u32 FULL_MASK = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

constexpr int ceil_div(int value, int step) {
    return (value + step - 1) / step;
}

constexpr int const_max(int a, int b) {
    return a > b ? a : b;
}

template <class T, class U>
constexpr bool is_same = false;
template <class T>
constexpr bool is_same<T, T> = true;

__forceinline__ float minus_infinity() {
    return __uint_as_float(0xff800000u);
}

__forceinline__ float sigmoid(float value) {
    return 1.f / (1.f + expf(-value));
}

// Returns the sum over each group of LANES neighbouring lanes, to all of them.
template <int LANES = WARP_SIZE>
__forceinline__ float warp_sum(float value) {
    #pragma unroll
    for (int offset = LANES / 2; offset > 0; offset /= 2) {
        value += __shfl_xor_sync(FULL_MASK, value, offset);
    }
    return value;
}

// Returns the maximum over each group of LANES neighbouring lanes, to all of them.
template <int LANES = WARP_SIZE>
__forceinline__ float warp_max(float value) {
    #pragma unroll
    for (int offset = LANES / 2; offset > 0; offset /= 2) {
        value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, offset));
    }
    return value;
}

// Returns the sum over the block to every thread, with one barrier. `scratch` is shared memory for
// a float per warp, and each call needs its own.
__forceinline__ float block_sum(float value, float* scratch) {
    value = warp_sum(value);
    if (threadIdx.x % WARP_SIZE == 0) {
        scratch[threadIdx.x / WARP_SIZE] = value;
    }
    __syncthreads();
    return warp_sum(threadIdx.x % WARP_SIZE < WARPS ? scratch[threadIdx.x % WARP_SIZE] : 0.f);
}

// Returns the maximum over the block to every thread. `scratch` is as for `block_sum`.
__forceinline__ float block_max(float value, float* scratch) {
    value = warp_max(value);
    if (threadIdx.x % WARP_SIZE == 0) {
        scratch[threadIdx.x / WARP_SIZE] = value;
    }
    __syncthreads();
    return warp_max(scratch[threadIdx.x % WARP_SIZE % WARPS]);
}

// Loads four floats at once. `from` must be 16-byte aligned.
__forceinline__ void load_float4(float* to, const float* from) {
    const float4 values = *(const float4*)from;
    to[0] = values.x;
    to[1] = values.y;
    to[2] = values.z;
    to[3] = values.w;
}

// Stores four floats at once. `to` must be 16-byte aligned.
__forceinline__ void store_float4(float* to, const float* from) {
    *(float4*)to = make_float4(from[0], from[1], from[2], from[3]);
}

// Maps floats to unsigned integers that sort in the same order.
__forceinline__ u32 sort_key(float value) {
    const u32 bits = __float_as_uint(value + 0.f);  // Adding zero turns -0 into +0.
    const bool negative = bits >> 31;
    return negative ? ~bits : bits | 0x80000000u;
}
