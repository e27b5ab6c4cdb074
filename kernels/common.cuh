// Small helpers for all kernels. The host defines a kernel's upper-case parameters, THREADS and
// SHARED_BYTES among them, as constants ahead of its source.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr u32 FULL_MASK = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int const_max(int a, int b) { return a > b ? a : b; }

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

__forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// Over groups of LANES neighbouring lanes.
template <int LANES = 32>
__forceinline__ float warp_sum(float value) {
    UNROLL for (int i = LANES / 2; i > 0; i /= 2) value += __shfl_xor_sync(FULL_MASK, value, i);
    return value;
}

template <int LANES = 32>
__forceinline__ float warp_max(float value) {
    UNROLL for (int i = LANES / 2; i > 0; i /= 2) value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, i));
    return value;
}

// Over the block, with one barrier. `scratch` holds a float for each warp, and serves one call.
__forceinline__ float block_sum(float value, float* scratch) {
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < THREADS / 32 ? scratch[threadIdx.x % 32] : 0.f);
}

__forceinline__ float block_max(float value, float* scratch) {
    value = warp_max(value);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_max(scratch[threadIdx.x % 32 % (THREADS / 32)]);
}

__forceinline__ void load_float4(float* to, const float* from) {
    const float4 v = *(const float4*)from;
    to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}

__forceinline__ void store_float4(float* to, const float* from) {
    *(float4*)to = make_float4(from[0], from[1], from[2], from[3]);
}

__forceinline__ float swiglu(float gate, float up) { return gate / (1.f + fast_exp2(-LOG2_E * gate)) * up; }

// SwiGLU, or gpt-oss's form of it. The comparisons let a NaN through.
template <bool CLAMPED>
__forceinline__ float gated_activation(float gate, float up) {
    if (!CLAMPED) return swiglu(gate, up);
    gate = gate > 7.f ? 7.f : gate, up = fabsf(up) > 7.f ? copysignf(7.f, up) : up;
    return gate / (1.f + fast_exp2(-1.702f * LOG2_E * gate)) * (up + 1.f);
}

// Unsigned integers in the order of the floats.
__forceinline__ u32 sort_key(float value) {
    const u32 bits = __float_as_uint(value + 0.f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}
