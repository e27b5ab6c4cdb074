// Q4_K with 32 bytes of fifth bits, one bit a run, ahead of the nibbles.
#pragma once
#include "quant/q4_k.cuh"

struct Q5_K : Format<256, 176> {
    static constexpr bool OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r = Q4_K::scaled_nibbles(block, block + 48, run);
        u32 fifth[8];
        load<8>(fifth, block + 16);
        UNROLL for (int i = 0; i < 8; i++) r.q[i] += 16 * (fifth[i] >> run & 0x01010101u);
        return r;
    }
};
