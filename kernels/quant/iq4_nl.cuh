// half scale | 16 bytes of nibbles, which index 16 uneven levels
#pragma once
#include "quant.cuh"

struct IQ4_NL : Format<32, 18> {
    static constexpr bool SIGNED = true;

    static __forceinline__ void levels(Run& r, const u32* words) {
        const uint4 table = make_uint4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);  // -127, -104 ... 89, 113
        UNROLL for (int i = 0; i < 4; i++) look_up(words[i], table, r.q[i], r.q[i + 4]);
    }

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[4];
        load<4, 2>(w, block + 2);
        levels(r, w);
        r.scale[0] = load_f16(block);
        return r;
    }
};
