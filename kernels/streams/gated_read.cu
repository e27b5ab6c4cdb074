// Does all that follows the first projection of gated streams, for a few rows.
//
// A block takes BLOCK_COLUMNS columns of every stream, and so as many gates of each. A thread takes
// one run of a gate's weights, which it keeps in registers.
//
// Parameters: format A; N_EMBD, RANK, BLOCK_COLUMNS.
#include "quant.cuh"
#include "streams/streams.cuh"

struct Args {
    GemmResults results;  // stream_project's, of down and of any inject
    Matrix up;
    StreamRead read;
    const float* x;
    const float* norm_weight;  // [STREAMS][N_EMBD]
    const float* inv_rms;      // [row][STREAMS]
};

constexpr int GATES = STREAMS * BLOCK_COLUMNS;
constexpr int RUNS = RANK / RUN_VALUES;
static_assert(GATES == WARP_SIZE && RUNS == WARPS, "A lane takes a gate, and a warp takes a run.");

// Returns one result of stream_project. Unlike `load_results`, it reads all the splits at once.
__forceinline__ float load_projected(const GemmResults& results, int row, int which, int output) {
    const Matrix& matrix = results.matrices[which];
    float dot = 0.f;
    #pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        const int split_row = stream * results.tokens + row;
        dot += results.accumulators[split_row * results.stride + matrix.out_offset + output];
    }
    return scale_and_bias(matrix, dot, output);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gated_read(const __grid_constant__ Args args) {
    __shared__ __align__(16) float gate_inputs[RANK];
    __shared__ float dots[RUNS][GATES];
    const int run = threadIdx.x / GATES;
    const int gate = threadIdx.x % GATES;
    const int stream = gate % STREAMS;
    const int column = blockIdx.x * BLOCK_COLUMNS + gate / STREAMS;
    const int index = stream * N_EMBD + column;

    load_codebook<A>();
    __syncthreads();
    float weights[RUN_VALUES];
    dequantize_run<A>(weights, args.up.data + (size_t)index * bytes_of<A>(RANK), run);
    const float norm_weight = args.norm_weight[index];
    await_previous_kernel();
    allow_next_kernel();

    for (int row = 0; row < args.results.tokens; row++) {
        const float inv_rms = args.inv_rms[row * STREAMS + stream];
        const float normed = args.x[(size_t)row * ROW_VALUES + index] * inv_rms * norm_weight;
        const float projected = load_projected(args.results, row, MATRIX_DOWN, threadIdx.x);
        if (blockIdx.x == 0 && threadIdx.x < args.results.matrices[MATRIX_INJECT].rows) {
            const float logit = load_projected(args.results, row, MATRIX_INJECT, threadIdx.x);
            args.read.mixing[row * MIXING_FLOATS + threadIdx.x] = logit / STREAMS;
        }
        gate_inputs[threadIdx.x] = gate_input(projected);
        __syncthreads();

        float dot = 0.f;
        #pragma unroll
        for (int i = 0; i < RUN_VALUES; i++) {
            dot += weights[i] * gate_inputs[run * RUN_VALUES + i];
        }
        dots[run][gate] = dot;
        __syncthreads();

        if (run == 0) {
            #pragma unroll
            for (int other = 1; other < RUNS; other++) {
                dot += dots[other][gate];
            }
            const float gated = sigmoid(scale_and_bias(args.up, dot, index)) * normed;
            const float mean = warp_sum<STREAMS>(gated) / STREAMS;
            if (stream == 0) {
                args.read.input[(size_t)row * N_EMBD + column] = mean;
                args.read.output[(size_t)row * N_EMBD + column] = 0.f;
            }
        }
    }
}
