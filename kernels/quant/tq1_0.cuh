// 32 bytes of five trits | 16 bytes of five trits | 4 bytes of four trits | half scale
#pragma once
#include "quant.cuh"

struct TQ1_0 : Format<256, 54> {
    static constexpr int ZERO = 1;

    // A byte is a fraction in base 3: times 3^n drops n trits, and the next is what a further 3 carries out.
    static __forceinline__ u32 trits(u32 word, u32 power) {
        const u32 even = ((word & 0x00ff00ffu) * power & 0x00ff00ffu) * 3;
        const u32 odd = (__byte_perm(word, 0, 0x4341) * power & 0x00ff00ffu) * 3;
        return __byte_perm(even, odd, 0x7351);
    }

    static __forceinline__ u32 power_of_three(u32 n) { return __byte_perm(0x1b090301u, 81, 0x5550 + n); }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run r;
        u32 last;
        load<1>(&last, block + 48);
        UNROLL for (int h = 0; h < 2; h++) {
            u32 w[4];
            load<4>(w, block + (run < 5 ? 16 * h : 32));
            const bool tail = h == 1 && run == 7;
            const u32 power = power_of_three(run < 5 ? run : 2 * (run - 5) + h);
            UNROLL for (int i = 0; i < 4; i++) r.q[4 * h + i] = trits(tail ? last : w[i], tail ? power_of_three(i) : power);
        }
        r.scale[0] = load_f16(block + 52);
        return r;
    }
};
