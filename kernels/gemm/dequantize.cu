// Dequantises blocks of format A to FP16, or to floats if not TO_F16.
//
// A thread decodes a run. Its warp transposes 32 runs in shared memory, so that it can write them
// in whole cache lines.
//
// Parameters: format A; TO_F16.
#include "quant.cuh"

struct Args {
    const u8* blocks;
    uint4* out;
    long long runs;
};

constexpr int RUN_CHUNKS = TO_F16 ? 4 : 8;  // 16-byte chunks of output for a run
constexpr int WARP_VALUES = WARP_SIZE * RUN_VALUES;

// Returns the i-th 32-bit word of a run's output.
__forceinline__ u32 output_word(const float (&values)[RUN_VALUES], int i) {
    return TO_F16 ? pack_f16x2(values[2 * i], values[2 * i + 1]) : __float_as_uint(values[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize(const __grid_constant__ Args args) {
    __shared__ uint4 chunks[WARPS][WARP_SIZE][RUN_CHUNKS + 1];  // padded against bank conflicts
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    load_codebook<A>();
    __syncthreads();
    await_previous_kernel();

    const long long start = blockIdx.x * THREADS + WARP_SIZE * warp;
    for (long long first_run = start; first_run < args.runs; first_run += gridDim.x * THREADS) {
        if (first_run + lane < args.runs) {
            const u8* blocks = args.blocks + first_run / WARP_SIZE * bytes_of<A>(WARP_VALUES);
            float values[RUN_VALUES];
            dequantize_run<A>(values, blocks, lane);
            #pragma unroll
            for (int i = 0; i < RUN_CHUNKS; i++) {
                chunks[warp][lane][i] =
                    make_uint4(output_word(values, 4 * i), output_word(values, 4 * i + 1),
                               output_word(values, 4 * i + 2), output_word(values, 4 * i + 3));
            }
        }
        __syncwarp();
        #pragma unroll
        for (int i = 0; i < RUN_CHUNKS; i++) {
            const int chunk = WARP_SIZE * i + lane;
            const int run = chunk / RUN_CHUNKS;
            if (first_run + run < args.runs) {
                args.out[first_run * RUN_CHUNKS + chunk] = chunks[warp][run][chunk % RUN_CHUNKS];
            }
        }
        __syncwarp();
    }
}
