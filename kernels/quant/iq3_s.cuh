// half d | 64 index bytes, four values each | 64 ninth index bits | 256 signs | 8 4-bit scales
#pragma once
#include "quant.cuh"
#include "grids/iq3_s.cuh"

struct IQ3_S : Format<256, 110> {
    static constexpr bool SIGNED = true;
    static constexpr int GRID_WORDS = sizeof(IQ3_S_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ3_S_GRID; }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 index[2], signs;
        load<2, 2>(index, block + 2 + 8 * run);
        load<1, 2>(&signs, block + 74 + 4 * run);
        const u32 ninth = block[66 + run];
        UNROLL for (int i = 0; i < 8; i++)
            r.q[i] = negate_bytes(grid<IQ3_S>()[byte_of(index[i / 4], i % 4) | (ninth >> i & 1) << 8], signs >> 4 * i);
        r.scale[0] = load_f16(block) * (1 + 2 * (block[106 + run / 2] >> run % 2 * 4 & 15));
        return r;
    }
};
