// A block of IQ4_NL has, at these byte offsets:
//    0  d   an FP16 scale
//    2  qs  32 nibbles, which index 16 uneven levels
#pragma once
#include "quant.cuh"

struct IQ4_NL : Format<32, 18> {
    static constexpr bool SIGNED = true;

    // Turns the 32 nibbles of four words into their levels.
    static __forceinline__ void decode_levels(Run& out, const u32* qs) {
        // As signed bytes, these are -127, -104, ..., 89, 113.
        const uint4 levels = make_uint4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            look_up_nibbles(qs[i], levels, out.q[i], out.q[i + 4]);
        }
    }

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 qs[4];
        load<4, 2>(qs, block + 2);
        decode_levels(out, qs);
        out.scale[0] = load_f16(block);
        return out;
    }
};
