// half d | 32 index bytes | for each run: 4 x 3 high index bits, a 3-bit scale and the sign of a shift by 1/8
#pragma once
#include "quant.cuh"
#include "grids/iq1_s.cuh"

struct IQ1_S : Format<256, 50> {
    static constexpr int ZERO = 9;
    static constexpr int GRID_WORDS = sizeof(IQ1_S_GRID) / 4;
    static __forceinline__ const u32* grid_source() { return IQ1_S_GRID; }

    // Eight values in eighths. A grid word holds eight trits as 0, 1 or 2: four in the low nibbles, four in the high.
    template <class Q>
    static __forceinline__ void eighths(u32* q, u32 index, bool shift_down) {
        const u32 entry = grid<Q>()[index], shift = shift_down ? 0 : 0x02020202u;
        q[0] = (entry & 0x03030303u) * 8 + shift, q[1] = (entry >> 1 & 0x18181818u) + shift;
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 low;
        load<1, 2>(&low, block + 2 + 4 * run);
        const u32 high = load_u16(block + 34 + 2 * run);
        UNROLL for (int i = 0; i < 4; i++) eighths<IQ1_S>(r.q + 2 * i, byte_of(low, i) | (high >> 3 * i & 7) << 8, high >> 15);
        r.scale[0] = load_f16(block) * (int)(2 * (high >> 12 & 7) + 1) * 0.125f;
        return r;
    }
};
