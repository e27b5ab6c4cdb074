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
    const u8* next_weights;    // of the next kernel, or null
    int next_bytes;
    float eps;
};

constexpr int STREAM_RUNS = N_EMBD / RUN_VALUES;
constexpr int OUTPUT_WARPS = ceil_div(STREAM_RUNS, WARP_SIZE);  // These share a matrix's row.
constexpr int BLOCK_OUTPUTS = WARPS / OUTPUT_WARPS;
constexpr int ROUNDS = ceil_div(N_EMBD / 4, THREADS);
constexpr int LINE_BYTES = 128;

// Starts to read the next kernel's weights into L2. That kernel finds no room to start early.
__forceinline__ void prefetch_next_weights(const Args& args) {
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    const int num_blocks = gridDim.x * gridDim.y;
    const int block_lines = ceil_div(ceil_div(args.next_bytes, LINE_BYTES), num_blocks);
    const int offset = (block * block_lines + threadIdx.x) * LINE_BYTES;
    if (threadIdx.x < block_lines && offset < args.next_bytes) {
        prefetch_l2(args.next_weights + offset);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_project(const __grid_constant__ Args args) {
    // The padding spreads the runs over the banks.
    __shared__ __align__(16) float inputs[STREAM_RUNS][RUN_VALUES + 4];
    __shared__ float scratch[WARP_SIZE];
    __shared__ float warp_dots[WARPS];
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

    load_codebook<A>();
    load_codebook<B>();
    __syncthreads();
    float weights[RUN_VALUES];
    if (has_run) {
        with_format<A, B, A>(which, [&](auto format) {
            using Q = decltype(format);
            const u8* bytes = matrix.data + (size_t)matrix_row * bytes_of<Q>(ROW_VALUES);
            dequantize_run<Q>(weights, bytes, stream * STREAM_RUNS + run);
        });
    }
    float norm_weights[ROUNDS][4];
    #pragma unroll
    for (int round = 0; round < ROUNDS && NORM; round++) {
        const int first = min(4 * (round * THREADS + (int)threadIdx.x), N_EMBD - 4);
        load_float4(norm_weights[round], args.norm_weight + stream * N_EMBD + first);
    }
    await_previous_kernel();
    allow_next_kernel();
    prefetch_next_weights(args);

    for (int row = 0; row < results.tokens; row++) {
        const float* x = args.x + (size_t)row * ROW_VALUES + stream * N_EMBD;
        float sum_squares = 0.f;
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int first = 4 * (round * THREADS + threadIdx.x);
            if (first >= N_EMBD) {
                break;
            }
            float values[4];
            load_float4(values, x + first);
            #pragma unroll
            for (int i = 0; i < 4 && NORM; i++) {
                sum_squares += values[i] * values[i];
                values[i] *= norm_weights[round][i];
            }
            store_float4(&inputs[first / RUN_VALUES][first % RUN_VALUES], values);
        }
        sum_squares = block_sum(sum_squares, scratch);  // Its barrier also serves `inputs`.

        float dot = 0.f;
        #pragma unroll
        for (int i = 0; i < RUN_VALUES && has_run; i += 4) {
            float values[4];
            load_float4(values, &inputs[run][i]);
            #pragma unroll
            for (int j = 0; j < 4; j++) {
                dot += values[j] * weights[i + j];
            }
        }
        dot = warp_sum(dot);
        if (threadIdx.x % WARP_SIZE == 0) {
            warp_dots[warp] = dot;
        }
        __syncthreads();

        if (has_output && run == 0) {
            for (int other = 1; other < OUTPUT_WARPS; other++) {
                dot += warp_dots[warp + other];
            }
            const float inv_rms = NORM ? rsqrtf(sum_squares / N_EMBD + args.eps) : 1.f;
            const int split_row = stream * results.tokens + row;
            args.accumulators[split_row * results.stride + matrix.out_offset + matrix_row] =
                dot * inv_rms;
            if (output == 0 && NORM) {
                args.inv_rms[row * STREAMS + stream] = inv_rms;
            }
            if (output == 0 && stream == 0) {
                args.token_scales[row] = 1.f;
            }
        }
    }
}
