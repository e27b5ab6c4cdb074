// Multiplies each head's vectors by that head's own matrix on tensor cores: into the latent's space, or out of it.
//
// A block decodes the weights for BLOCK_OUTPUTS outputs (x) of one head (y) into shared memory, and then its warps take 16
// tokens at a time (z). Lane t of a quad feeds the tensor core the t-th quarter of a run, on both sides.
//
// Parameters: format A; INPUTS, OUTPUTS, BLOCK_OUTPUTS, TO_F16; TRANSPOSED if the matrix has a row for each input.
#include "attention/kv.cuh"
#include "quant.cuh"

struct Args {
    const u8* weights;  // a matrix for each head
    const uint4* x;     // FP16 [token][head][INPUTS]
    void* out;          // FP16 if TO_F16, else floats
    int head_bytes;     // from one head's matrix to the next
    int token_pitch;    // of `out`, in values
    int head_pitch;     // of `out`, in values
    int tokens;
};

constexpr int WARPS = THREADS / 32, RUNS = INPUTS / 32;

struct Quarter {
    uint4 runs[BLOCK_OUTPUTS][RUNS | 1];
    uint4 padding[2];  // with the odd pitch, it spreads two quads over all banks
};
static_assert(4 * sizeof(Quarter) <= SHARED_BYTES);

__forceinline__ void decode_slab(const u8* matrix, Quarter* to) {
    _Pragma("unroll 2") for (int at = threadIdx.x; at < BLOCK_OUTPUTS * RUNS; at += THREADS) {
        u32 w[16];
        if constexpr (TRANSPOSED) {
            const int input = at % INPUTS, run = at / INPUTS;
            dequantize_run_f16<A>(w, matrix + input * bytes_of<A>(OUTPUTS), blockIdx.x * (BLOCK_OUTPUTS / 32) + run);
            UNROLL for (int i = 0; i < 32; i++)
                ((u16*)&to[input / 8 % 4].runs[32 * run + i][input / 32])[input % 8] = w[i / 2] >> i % 2 * 16;
        } else {
            const int output = at / RUNS, run = at % RUNS;
            dequantize_run_f16<A>(w, matrix + (blockIdx.x * BLOCK_OUTPUTS + output) * bytes_of<A>(INPUTS), run);
            UNROLL for (int i = 0; i < 4; i++)
                to[i].runs[output][run] = make_uint4(w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) mla_heads(const __grid_constant__ Args a) {
    Quarter* quarters = (Quarter*)dynamic_shared();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, head = blockIdx.y;
    load_codebook<A>();
    __syncthreads();
    decode_slab(a.weights + (size_t)head * a.head_bytes, quarters);
    __syncthreads();
    await_previous_kernel();
    allow_next_kernel();

    for (int first = 16 * (blockIdx.z * WARPS + threadIdx.x / 32); first < a.tokens; first += 16 * WARPS * gridDim.z) {
        const uint4* x[2];  // spare tokens repeat the last, and are not written
        UNROLL for (int h = 0; h < 2; h++)
            x[h] = a.x + ((size_t)min(first + g + 8 * h, a.tokens - 1) * gridDim.y + head) * (INPUTS / 8) + t;
        _Pragma("unroll 1") for (int output = 0; output < BLOCK_OUTPUTS; output += 32) {
            float sums[4][4] = {};
            _Pragma("unroll 8") for (int run = 0; run < RUNS; run++) {
                const uint4 upper = x[0][4 * run], lower = x[1][4 * run];
                UNROLL for (int n = 0; n < 4; n++) {
                    // In this order of outputs, a lane ends up with eight neighbours.
                    const uint4 w = quarters[t].runs[output + g / 2 * 8 + 2 * n + g % 2][run];
                    mma(sums[n], upper.x, lower.x, upper.y, lower.y, w.x, w.y);
                    mma(sums[n], upper.z, lower.z, upper.w, lower.w, w.z, w.w);
                }
            }
            UNROLL for (int h = 0; h < 2; h++) {
                const int token = first + g + 8 * h;
                if (token >= a.tokens) continue;
                const size_t at = (size_t)token * a.token_pitch + head * a.head_pitch + blockIdx.x * BLOCK_OUTPUTS + output + 8 * t;
                float v[8];
                UNROLL for (int i = 0; i < 8; i++) v[i] = sums[i / 2][2 * h + i % 2];
                const auto two = [&](int i) { return pack_f16x2(clamp_to_f16(v[i]), clamp_to_f16(v[i + 1])); };
                if (TO_F16) *(uint4*)((u16*)a.out + at) = make_uint4(two(0), two(2), two(4), two(6));
                else store_float4((float*)a.out + at, v), store_float4((float*)a.out + at + 4, v + 4);
            }
        }
    }
}
