// A block of MXFP4 has, at these byte offsets:
//    0  e   an E8M0 scale, which is an exponent alone
//    1  qs  32 E2M1 nibbles
#pragma once
#include "quant.cuh"

struct MXFP4 : Format<32, 17> {
    static constexpr bool SIGNED = true;

    // Returns twice each E2M1 value, which is an integer. The scale is halved to match.
    static __forceinline__ uint4 doubled_levels() {
        return make_uint4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
    }

    static __forceinline__ Run decode(const u8* block, u32) {
        Run out;
        u32 qs[4];
        load<4, 1>(qs, block + 1);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            look_up_nibbles(qs[i], doubled_levels(), out.q[i], out.q[i + 4]);
        }
        // The halved scale is 2^(exponent - 128). For the two least exponents that is subnormal.
        const u32 exponent = block[0];
        const u32 scale_bits = exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23;
        out.scale[0] = __uint_as_float(scale_bits);
        return out;
    }
};
