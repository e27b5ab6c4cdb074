// Multiplies each head's vectors by that head's own matrix, on tensor cores. These are MLA's
// absorbed projections: of the queries into the latent space, and of the results out of it.
//
// A block dequantises the weights for BLOCK_OUTPUTS outputs (x) of one head (y) into shared memory.
// Then its warps take 16 tokens at a time (z). Lane t of a quad feeds the tensor core the t-th
// quarter of a run, on both sides.
//
// Parameters: format A; INPUTS, OUTPUTS, BLOCK_OUTPUTS, TO_F16; and TRANSPOSED, if the matrix has a
// row for each input.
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

constexpr int RUNS = INPUTS / RUN_VALUES;

// The same quarter of every run of the block's weights, in FP16.
struct Quarter {
    uint4 runs[BLOCK_OUTPUTS][RUNS | 1];
    uint4 padding[2];  // With the odd pitch, this spreads two quads over all banks.
};

static_assert(4 * sizeof(Quarter) <= SHARED_BYTES);

// Dequantises the block's part of a head's matrix into the four quarters. A barrier must follow.
__forceinline__ void dequantize_weights(const u8* matrix, Quarter* quarters) {
    #pragma unroll 2
    for (int index = threadIdx.x; index < BLOCK_OUTPUTS * RUNS; index += THREADS) {
        u32 pairs[16];
        if constexpr (TRANSPOSED) {
            // A stored run holds the weights of one input for 32 outputs, so they scatter.
            const int input = index % INPUTS;
            const int run = index / INPUTS;
            const u8* row = matrix + input * bytes_of<A>(OUTPUTS);
            dequantize_run_f16<A>(pairs, row, blockIdx.x * (BLOCK_OUTPUTS / RUN_VALUES) + run);
            #pragma unroll
            for (int i = 0; i < RUN_VALUES; i++) {
                const u16 weight = pairs[i / 2] >> (i % 2 * 16);
                uint4& chunk =
                    quarters[input / 8 % 4].runs[RUN_VALUES * run + i][input / RUN_VALUES];
                ((u16*)&chunk)[input % 8] = weight;
            }
        } else {
            const int output = index / RUNS;
            const int run = index % RUNS;
            const u8* row = matrix + (blockIdx.x * BLOCK_OUTPUTS + output) * bytes_of<A>(INPUTS);
            dequantize_run_f16<A>(pairs, row, run);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                quarters[i].runs[output][run] =
                    make_uint4(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
            }
        }
    }
}

// Writes eight consecutive results at `offset` of the output.
__forceinline__ void store_results(const Args& args, size_t offset, const float (&values)[8]) {
    if (TO_F16) {
        u32 pairs[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] = pack_f16x2(clamp_to_f16(values[2 * i]), clamp_to_f16(values[2 * i + 1]));
        }
        *(uint4*)((u16*)args.out + offset) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    } else {
        store_float4((float*)args.out + offset, values);
        store_float4((float*)args.out + offset + 4, values + 4);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    mla_heads(const __grid_constant__ Args args) {
    Quarter* quarters = (Quarter*)dynamic_shared();
    const int quad = threadIdx.x % WARP_SIZE / 4;
    const int quad_lane = threadIdx.x % 4;
    const int head = blockIdx.y;
    load_codebook<A>();
    __syncthreads();
    dequantize_weights(args.weights + (size_t)head * args.head_bytes, quarters);
    __syncthreads();
    await_previous_kernel();
    allow_next_kernel();

    const int start = 16 * (blockIdx.z * WARPS + threadIdx.x / WARP_SIZE);
    for (int first_token = start; first_token < args.tokens;
         first_token += 16 * WARPS * gridDim.z) {
        // A lane has two tokens. Spare ones repeat the last, and are not written.
        const uint4* x[2];
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            const int token = min(first_token + quad + 8 * h, args.tokens - 1);
            x[h] = args.x + ((size_t)token * gridDim.y + head) * (INPUTS / 8) + quad_lane;
        }

        #pragma unroll 1
        for (int first_output = 0; first_output < BLOCK_OUTPUTS; first_output += 32) {
            float accumulators[4][4] = {};
            #pragma unroll 8
            for (int run = 0; run < RUNS; run++) {
                const uint4 upper = x[0][4 * run];
                const uint4 lower = x[1][4 * run];
                #pragma unroll
                for (int n = 0; n < 4; n++) {
                    // With the outputs in this order, a lane ends up with eight consecutive ones.
                    const int output = first_output + quad / 2 * 8 + 2 * n + quad % 2;
                    const uint4 weights = quarters[quad_lane].runs[output][run];
                    mma(accumulators[n], upper.x, lower.x, upper.y, lower.y, weights.x, weights.y);
                    mma(accumulators[n], upper.z, lower.z, upper.w, lower.w, weights.z, weights.w);
                }
            }

            #pragma unroll
            for (int h = 0; h < 2; h++) {
                const int token = first_token + quad + 8 * h;
                if (token >= args.tokens) {
                    continue;
                }
                const size_t head_offset =
                    (size_t)token * args.token_pitch + head * args.head_pitch;
                const size_t offset =
                    head_offset + blockIdx.x * BLOCK_OUTPUTS + first_output + 8 * quad_lane;
                float values[8];
                #pragma unroll
                for (int i = 0; i < 8; i++) {
                    values[i] = accumulators[i / 2][2 * h + i % 2];
                }
                store_results(args, offset, values);
            }
        }
    }
}
