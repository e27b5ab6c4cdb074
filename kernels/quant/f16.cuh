// Any 32 FP16 values count as a block.
#pragma once
#include "quant.cuh"

struct F16 : Format<32, 64> {
    static constexpr bool IS_FLOAT = true;

    static __forceinline__ void to_floats(const u8* block, float (&values)[32]) {
        u32 pairs[16];
        load<16>(pairs, block);
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            values[i] = f16_to_f32(pairs[i / 2] >> (i % 2 * 16));
        }
    }
};

// The values are FP16 already, so they skip the round trip through floats.
template <>
__forceinline__ void dequantize_run_f16<F16>(u32 (&pairs)[16], const u8* row, u32 run) {
    F16::load<16>(pairs, block_of<F16>(row, run));
}
