// Halves, taken 32 at a time.
#pragma once
#include "quant.cuh"

struct F16 : Format<32, 64> {
    static constexpr bool FLOAT = true;

    static __forceinline__ void floats(const u8* block, float (&v)[32]) {
        u32 w[16];
        load<16>(w, block);
        UNROLL for (int i = 0; i < 32; i++) v[i] = f16_to_f32(w[i / 2] >> i % 2 * 16);
    }
};

template <>
__forceinline__ void dequantize_run_f16<F16>(u32 (&pairs)[16], const u8* row, u32 run) {
    F16::load<16>(pairs, block_of<F16>(row, run));
}
