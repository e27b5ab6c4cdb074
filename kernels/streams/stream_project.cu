// Multiplies a few rows of the streams by one or two matrices that are short and very wide.
//
// Matvec would leave most of the GPU idle on those. Here a block takes one stream (y) of a few of
// the matrices' rows (x), and a thread takes one run of weights, which it keeps in registers. The
// results are left as a GEMM's are, with a split for each stream.
//
// If NORM, each stream gets an RMS norm of its own first.
//
// Parameters: formats A, B; N_EMBD, NORM.
#include "quant.cuh"
#include "streams/streams.cuh"

struct Args {
    GemmResults results;
    const float* x;            // [row][STREAMS][N_EMBD]
    const float* norm_weight;  // [STREAMS][N_EMBD], only if NORM
    float* accumulators;       // as in `results`
    float* token_scales;       // as in `results`; all become 1
    float* inv_rms;            // [row][STREAMS], only if NORM
    float eps;
    int padding;
};

constexpr int STREAM_RUNS = N_EMBD / RUN_VALUES;
constexpr int OUTPUT_WARPS = ceil_div(STREAM_RUNS, WARP_SIZE);  // These share a matrix's row.
constexpr int BLOCK_OUTPUTS = WARPS / OUTPUT_WARPS;

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_project(const __grid_constant__ Args args) {
    __shared__ float2 warp_sums[WARPS];  // the dot product, and the sum of squares
    const GemmResults& results = args.results;
    const int stream = blockIdx.y;
    const int warp = threadIdx.x / WARP_SIZE;
    const int run = threadIdx.x % (OUTPUT_WARPS * WARP_SIZE);
    const int output = blockIdx.x * BLOCK_OUTPUTS + warp / OUTPUT_WARPS;
    const int which = output >= results.matrices[0].rows;
    const Matrix& matrix = results.matrices[which];
    const int matrix_row = output - which * results.matrices[0].rows;
    const bool has_output = matrix_row < matrix.rows;
    const bool has_run = has_output && run < STREAM_RUNS;
    const int column = stream * N_EMBD + run * RUN_VALUES;

    load_codebook<A>();
    load_codebook<B>();
    __syncthreads();
    float weights[RUN_VALUES];
    if (has_run) {
        with_format<A, B, A>(which, [&](auto format) {
            using Q = decltype(format);
            const u8* bytes = matrix.data + (size_t)matrix_row * bytes_of<Q>(ROW_VALUES);
            dequantize_run<Q>(weights, bytes, column / RUN_VALUES);
        });
        if (NORM) {
            #pragma unroll
            for (int i = 0; i < RUN_VALUES; i += 4) {
                float norm_weights[4];
                load_float4(norm_weights, args.norm_weight + column + i);
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    weights[i + j] *= norm_weights[j];
                }
            }
        }
    }
    await_previous_kernel();
    allow_next_kernel();

    for (int row = 0; row < results.tokens; row++) {
        float2 sums = make_float2(0.f, 0.f);
        if (has_run) {
            #pragma unroll
            for (int i = 0; i < RUN_VALUES; i += 4) {
                float values[4];
                load_float4(values, args.x + (size_t)row * ROW_VALUES + column + i);
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    sums.x += values[j] * weights[i + j];
                    sums.y += values[j] * values[j];
                }
            }
        }
        sums = make_float2(warp_sum(sums.x), warp_sum(sums.y));
        if (threadIdx.x % WARP_SIZE == 0) {
            warp_sums[warp] = sums;
        }
        __syncthreads();

        if (has_output && run == 0) {
            for (int other = 1; other < OUTPUT_WARPS; other++) {
                sums.x += warp_sums[warp + other].x;
                sums.y += warp_sums[warp + other].y;
            }
            const float inv_rms = NORM ? rsqrtf(sums.y / N_EMBD + args.eps) : 1.f;
            const int split_row = stream * results.tokens + row;
            args.accumulators[split_row * results.stride + matrix.out_offset + matrix_row] =
                sums.x * inv_rms;
            if (output == 0 && NORM) {
                args.inv_rms[row * STREAMS + stream] = inv_rms;
            }
            if (output == 0 && stream == 0) {
                args.token_scales[row] = 1.f;
            }
        }
        __syncthreads();
    }
}
