// A block of IQ4_XS has, at these byte offsets:
//    0  d         an FP16 scale
//    2  scales_h  the high two bits of eight 6-bit scales
//    4  scales_l  their low four bits
//    8  qs        256 nibbles, which index IQ4_NL's levels
#pragma once
#include "quant/iq4_nl.cuh"

struct IQ4_XS : Format<256, 136> {
    static constexpr bool SIGNED = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 header[2];
        u32 qs[4];
        load<2>(header, block);
        load<4, 8>(qs, block + 8 + 16 * run);
        IQ4_NL::decode_levels(out, qs);
        const u32 scale_l = (header[1] >> (4 * run)) & 15;
        const u32 scale_h = (header[0] >> (16 + 2 * run)) & 3;
        const int scale = scale_l | (scale_h << 4);
        out.scale[0] = f16_to_f32(header[0]) * (scale - 32);
        return out;
    }
};
