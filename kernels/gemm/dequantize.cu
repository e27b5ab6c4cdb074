// Blocks of format A to halves, or to floats if not TO_F16.
// A thread decodes a run; its warp turns 32 runs round in shared memory, to write them in whole lines.
#include "quant.cuh"

struct Args {
    const u8* blocks;
    uint4* out;
    long long runs;
};

constexpr int RUN_CHUNKS = TO_F16 ? 4 : 8;

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const __grid_constant__ Args a) {
    __shared__ uint4 turned[THREADS / 32][32][RUN_CHUNKS + 1];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    load_codebook<A>();
    __syncthreads();
    await_previous_kernel();
    for (long long first = blockIdx.x * THREADS + 32 * warp; first < a.runs; first += gridDim.x * THREADS) {
        if (first + lane < a.runs) {
            float v[32];
            dequantize_run<A>(v, a.blocks + first / 32 * bytes_of<A>(32 * 32), lane);
            const auto word = [&](int i) { return TO_F16 ? pack_f16x2(v[2 * i], v[2 * i + 1]) : __float_as_uint(v[i]); };
            UNROLL for (int i = 0; i < RUN_CHUNKS; i++)
                turned[warp][lane][i] = make_uint4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3));
        }
        __syncwarp();
        UNROLL for (int i = 0; i < RUN_CHUNKS; i++) {
            const int at = 32 * i + lane;
            if (first + at / RUN_CHUNKS < a.runs) a.out[first * RUN_CHUNKS + at] = turned[warp][at / RUN_CHUNKS][at % RUN_CHUNKS];
        }
        __syncwarp();
    }
}
