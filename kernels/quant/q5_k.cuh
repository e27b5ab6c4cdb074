// A block of Q5_K starts like one of Q4_K, and then has, at these byte offsets:
//   16  qh  the fifth bit of each value; a run has one bit of every byte
//   48  qs  256 nibbles, as in Q4_K
#pragma once
#include "quant/q4_k.cuh"

struct Q5_K : Format<256, 176> {
    static constexpr bool HAS_OFFSET = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out = Q4_K::decode_nibbles(block, block + 48, run);
        u32 qh[8];
        load<8>(qh, block + 16);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] += 16 * ((qh[i] >> run) & 0x01010101u);
        }
        return out;
    }
};
