// Blocks of format A to Q4_0, for a draft's copy of a matrix. A thread turns a run into a block:
// the value of the largest size becomes level 0, which stands for -8.
#include "quant.cuh"

struct Args {
    const u8* blocks;
    u16* out;
    long long runs;
};

extern "C" __global__ void __launch_bounds__(THREADS) requantize(const __grid_constant__ Args a) {
    load_codebook<A>();
    __syncthreads();
    await_previous_kernel();
    for (long long run = blockIdx.x * THREADS + threadIdx.x; run < a.runs; run += gridDim.x * THREADS) {
        float v[32], peak = 0.f;
        dequantize_run<A>(v, a.blocks + run / 32 * bytes_of<A>(32 * 32), run % 32);
        UNROLL for (int i = 0; i < 32; i++) peak = fabsf(v[i]) > fabsf(peak) ? v[i] : peak;
        const float scale = peak / -8.f, inverse = peak ? 1.f / scale : 0.f;
        const auto level = [&](int i) { return min(15, (int)(v[i] * inverse + 8.5f)); };
        u16* block = a.out + 9 * run;
        block[0] = pack_f16x2(scale, 0.f);
        UNROLL for (int i = 0; i < 16; i += 2)
            block[1 + i / 2] = level(i) | level(i + 16) << 4 | level(i + 1) << 8 | level(i + 17) << 12;
    }
}
