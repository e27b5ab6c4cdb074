// exponent byte | 16 bytes of E2M1 nibbles
#pragma once
#include "quant.cuh"

struct MXFP4 : Format<32, 17> {
    static constexpr bool SIGNED = true;

    // Twice each E2M1 value, which makes it an integer; the scale is halved to match.
    static __forceinline__ uint4 doubled() { return make_uint4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu); }

    static __forceinline__ Run decode(const u8* block, u32) {
        Run r;
        u32 w[4];
        load<4, 1>(w, block + 1);
        UNROLL for (int i = 0; i < 4; i++) look_up(w[i], doubled(), r.q[i], r.q[i + 4]);
        const u32 exponent = block[0];
        r.scale[0] = __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
        return r;
    }
};
