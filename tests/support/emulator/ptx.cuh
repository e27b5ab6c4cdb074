// Stands in for kernels/ptx.cuh. An asynchronous copy poisons its target at once and lands as late as it may.
#pragma once
#include "builtins.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;

alignas(16) static u8 shared_memory[SHARED_BYTES + 16];
inline u8* dynamic_shared() { return shared_memory; }

inline float f16_to_f32(u32 bits) { return __builtin_bit_cast(_Float16, (u16)bits); }
inline u32 half_bits(double value) { return __builtin_bit_cast(u16, (_Float16)value); }
inline u32 pack_f16x2(float low, float high) { return half_bits(low) | half_bits(high) << 16; }

inline u32 fma_f16x2(u32 a, u32 b, u32 c) {
    const auto one = [&](int at) { return (double)f16_to_f32(a >> at) * f16_to_f32(b >> at) + f16_to_f32(c >> at); };
    return half_bits(one(0)) | half_bits(one(16)) << 16;
}

inline u32 sub_f16x2(u32 a, u32 b) { return fma_f16x2(b, pack_f16x2(-1.f, -1.f), a); }
inline float fast_exp2(float x) { return exp2f(x); }
inline void prefetch_l2(const void*) {}
inline void await_previous_kernel() {}
inline void allow_next_kernel() {}

struct Copies {
    struct { uint4* to; uint4 value; int group; } flying[512];
    int count, committed;
};
static Copies copies[THREADS];

inline void cp_async(void* shared, const void* global, bool valid = true) {
    Copies& own = copies[threadIdx.x];
    const size_t at = (u8*)shared - shared_memory;
    if (own.count == 512 || at + 16 > SHARED_BYTES) abort();
    own.flying[own.count++] = {(uint4*)shared, valid ? *(const uint4*)global : uint4{}, own.committed};
    memset(shared, 0xff, 16);
}

inline void cp_async_commit() { copies[threadIdx.x].committed++; }

template <int PENDING>
void cp_async_wait() {
    Copies& own = copies[threadIdx.x];
    int kept = 0;
    for (int i = 0; i < own.count; i++) {
        if (own.flying[i].group < own.committed - PENDING) *own.flying[i].to = own.flying[i].value;
        else own.flying[kept++] = own.flying[i];
    }
    own.count = kept;
}

struct MatrixRow { u16 halves[8]; };

template <bool TRANSPOSE>
void ldmatrix(u32 (&m)[4], const void* shared) {
    const MatrixRow* rows = exchange(__builtin_bit_cast(MatrixRow, *(const uint4*)shared));
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++, rows += 8)
        m[i] = TRANSPOSE ? rows[2 * t].halves[g] | (u32)rows[2 * t + 1].halves[g] << 16
                         : rows[g].halves[2 * t] | (u32)rows[g].halves[2 * t + 1] << 16;
}

struct Fragments { float a[4][2], b[2][2]; };

__attribute__((noinline)) inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    const u32 words[6] = {a0, a1, a2, a3, b0, b1};
    Fragments own;
    for (int i = 0; i < 12; i++) (i < 8 ? own.a[i / 2] : own.b[i / 2 - 4])[i % 2] = f16_to_f32(words[i / 2] >> i % 2 * 16);
    const Fragments* lanes = exchange(own);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            c[i] += lanes[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2][k % 2] * lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8][k % 2];
}

static bool run_grid(Index grid, void (*kernel)()) {
    body = kernel, gridDim = grid;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                memset(shared_memory, 0xff, sizeof shared_memory);
                for (Copies& own : copies) own.count = 0;
                if (!run_block(THREADS)) return false;
            }
    return true;
}
