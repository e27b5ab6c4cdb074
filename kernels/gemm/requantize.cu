// Requantises blocks of format A to Q4_0, for a draft's copy of a matrix. A thread turns a run into
// a block. The value of the largest magnitude becomes level 0, which stands for -8.
//
// Parameters: format A.
#include "quant.cuh"

struct Args {
    const u8* blocks;
    u16* out;
    long long runs;
};

constexpr int OUT_BLOCK_WORDS = 9;  // of 16 bits: an FP16 scale, and then 32 nibbles
constexpr int WARP_VALUES = WARP_SIZE * RUN_VALUES;

extern "C" __global__ void __launch_bounds__(THREADS)
    requantize(const __grid_constant__ Args args) {
    load_codebook<A>();
    __syncthreads();
    await_previous_kernel();

    const long long start = blockIdx.x * THREADS + threadIdx.x;
    for (long long run = start; run < args.runs; run += gridDim.x * THREADS) {
        const u8* blocks = args.blocks + run / WARP_SIZE * bytes_of<A>(WARP_VALUES);
        float values[RUN_VALUES];
        dequantize_run<A>(values, blocks, run % WARP_SIZE);

        float extreme = 0.f;
        #pragma unroll
        for (int i = 0; i < RUN_VALUES; i++) {
            extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
        }
        const float scale = extreme / -8.f;
        const float inv_scale = extreme != 0.f ? 1.f / scale : 0.f;
        const auto level = [&](int i) {
            return min(15, (int)(values[i] * inv_scale + 8.5f));
        };

        u16* block = args.out + OUT_BLOCK_WORDS * run;
        block[0] = pack_f16x2(scale, 0.f);
        // Byte i holds value i in its low nibble, and value i + 16 in its high one.
        #pragma unroll
        for (int i = 0; i < 16; i += 2) {
            const int low_byte = level(i) | (level(i + 16) << 4);
            block[1 + i / 2] = low_byte | (level(i + 1) << 8) | (level(i + 17) << 12);
        }
    }
}
