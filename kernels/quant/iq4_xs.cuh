// half d | 8 6-bit scales: 2 bytes high, 4 bytes low | 128 bytes of nibbles, with IQ4_NL's levels
#pragma once
#include "quant/iq4_nl.cuh"

struct IQ4_XS : Format<256, 136> {
    static constexpr bool SIGNED = true;

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 head[2], w[4];
        load<2>(head, block);
        load<4, 8>(w, block + 8 + 16 * run);
        IQ4_NL::levels(r, w);
        const int scale = (head[1] >> 4 * run & 15) | (head[0] >> (16 + 2 * run) & 3) << 4;
        r.scale[0] = f16_to_f32(head[0]) * (scale - 32);
        return r;
    }
};
