// A block of TQ2_0 has, at these byte offsets:
//    0  qs  256 2-bit values; four runs share each 32 bytes
//   64  d   an FP16 scale
#pragma once
#include "quant.cuh"

struct TQ2_0 : Format<256, 66> {
    static constexpr int ZERO = 1;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        load<8>(out.q, block + run / 4 * 32);
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            out.q[i] = (out.q[i] >> (run % 4 * 2)) & 0x03030303u;
        }
        out.scale[0] = load_f16(block + 64);
        return out;
    }
};
