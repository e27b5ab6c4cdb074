// A block of TQ1_0 has, at these byte offsets:
//    0  qs  32 bytes of five trits each, for runs 0-4
//   32  qs  16 bytes of five trits each, for the next 80 values
//   48  qh  four bytes of four trits each, for the last 16 values
//   52  d   an FP16 scale
#pragma once
#include "quant.cuh"

struct TQ1_0 : Format<256, 54> {
    static constexpr int ZERO = 1;

    // Returns trit n of each of four bytes, given `power` = 3^n. A byte is a fraction in base 3.
    // Multiplying it by 3^n drops n trits, and the next trit is what a further 3 carries out.
    static __forceinline__ u32 extract_trits(u32 word, u32 power) {
        const u32 even_bytes = word & 0x00ff00ffu;
        const u32 even_trits = ((even_bytes * power) & 0x00ff00ffu) * 3;
        const u32 odd_bytes = __byte_perm(word, 0, 0x4341);
        const u32 odd_trits = ((odd_bytes * power) & 0x00ff00ffu) * 3;
        return __byte_perm(even_trits, odd_trits, 0x7351);
    }

    // Returns 3^n for n up to 4, from a table of bytes.
    static __forceinline__ u32 power_of_three(u32 n) {
        return __byte_perm(0x1b090301u, 81, 0x5550 + n);
    }

    static __forceinline__ Run decode(const u8* block, u32 run) {
        Run out;
        u32 qh;
        load<1>(&qh, block + 48);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            u32 qs[4];
            load<4>(qs, block + (run < 5 ? 16 * half : 32));
            const bool from_qh = half == 1 && run == 7;
            const u32 trit = run < 5 ? run : 2 * (run - 5) + half;
            const u32 qs_power = power_of_three(trit);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const u32 word = from_qh ? qh : qs[i];
                const u32 power = from_qh ? power_of_three(i) : qs_power;
                out.q[4 * half + i] = extract_trits(word, power);
            }
        }
        out.scale[0] = load_f16(block + 52);
        return out;
    }
};
