// An F8_E4M3 value is a sign, four bits of exponent and three of mantissa. With all seven set, it
// is a NaN. Any 32 values count as a block. The matrix's scale is a tensor of its own.
#pragma once
#include "quant.cuh"

struct F8_E4M3 : Format<32, 32> {
    static constexpr bool IS_FLOAT = true;

    // Converts the two low bytes of a word to FP16, which holds them exactly.
    static __forceinline__ u32 to_f16x2(u32 bytes) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 890
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)bytes));
        return pair;
#else
        // Shifted into the fields of an FP16 value, E4M3 reads 256 times too small. Only a NaN
        // carries into the exponent's top bit when 1 is added, and that bit makes it FP16's NaN.
        constexpr u32 TIMES_256 = 0x5c005c00u;
        constexpr u32 MINUS_ZERO = 0x80008000u;
        const u32 high_bytes = __byte_perm(bytes, 0, 0x1404);
        const u32 magnitudes = (high_bytes >> 1) & 0x3f803f80u;
        const u32 nan_bits = (magnitudes + 0x00800080u) & 0x40004000u;
        const u32 signs = high_bytes & 0x80008000u;
        return fma_f16x2(signs | nan_bits | magnitudes, TIMES_256, MINUS_ZERO);
#endif
    }

    static __forceinline__ void to_f16(const u8* block, u32 (&pairs)[16]) {
        u32 words[8];
        load<8>(words, block);
        #pragma unroll
        for (int i = 0; i < 16; i++) {
            pairs[i] = to_f16x2(words[i / 2] >> (i % 2 * 16));
        }
    }

    static __forceinline__ void to_floats(const u8* block, float (&values)[32]) {
        u32 pairs[16];
        to_f16(block, pairs);
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            values[i] = f16_to_f32(pairs[i / 2] >> (i % 2 * 16));
        }
    }
};

// The values skip the round trip through floats.
template <>
__forceinline__ void dequantize_run_f16<F8_E4M3>(u32 (&pairs)[16], const u8* row, u32 run) {
    F8_E4M3::to_f16(block_of<F8_E4M3>(row, run), pairs);
}
