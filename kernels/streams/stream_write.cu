// Writes a branch's output to all streams. A thread takes four columns (x) of a row (y).
//
// Parameters: N_EMBD, KIND.
#include "streams/streams.cuh"

// The values of KIND. REPEAT sets every stream to the output.
enum { REPEAT, GATED, MHC };

struct Args {
    const float* output;  // [row][N_EMBD]
    const float* mixing;  // [row][MIXING_FLOATS], unless REPEAT
    float* x;
    int iterations;  // of Sinkhorn's algorithm, if MHC
    float eps;
};

// Returns entry [lane / STREAMS][lane % STREAMS] of the mix. Each half of a warp computes all of
// it.
__forceinline__ float sinkhorn(const Args& args, const float* logits) {
    const float logit = logits[threadIdx.x % (STREAMS * STREAMS)];
    float mix = expf(logit - warp_max<STREAMS>(logit));
    mix = mix / warp_sum<STREAMS>(mix) + args.eps;
    for (int iteration = 0; iteration < args.iterations; iteration++) {
        if (iteration > 0) {
            mix /= warp_sum<STREAMS>(mix) + args.eps;
        }
        float column_sum = mix + __shfl_xor_sync(FULL_MASK, mix, STREAMS);
        column_sum += __shfl_xor_sync(FULL_MASK, column_sum, 2 * STREAMS);
        mix /= column_sum + args.eps;
    }
    return mix;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_write(const __grid_constant__ Args args) {
    __shared__ float mix[STREAMS * STREAMS];
    const size_t row = blockIdx.y;
    const int column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    const bool has_columns = column < N_EMBD;
    float* x = args.x + row * ROW_VALUES + column;
    const float* mixing = args.mixing + row * MIXING_FLOATS;
    await_previous_kernel();
    allow_next_kernel();

    float output[4];
    float streams[STREAMS][4];
    float write_logits[STREAMS] = {};
    if (has_columns) {
        load_float4(output, args.output + row * N_EMBD + column);
    }
    if (has_columns && KIND != REPEAT) {
        load_float4(write_logits, mixing + (KIND == MHC ? STREAMS : 0));
        #pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            load_float4(streams[stream], x + stream * N_EMBD);
        }
    }
    if (KIND == MHC) {
        if (threadIdx.x < WARP_SIZE) {
            const float entry = sinkhorn(args, mixing + 2 * STREAMS);
            if (threadIdx.x < STREAMS * STREAMS) {
                mix[threadIdx.x] = entry;
            }
        }
        __syncthreads();
    }
    if (!has_columns) {
        return;
    }

    #pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        const float weight = KIND == REPEAT ? 1.f : 2.f * sigmoid(write_logits[stream]);
        float values[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = weight * output[i];
            if (KIND == GATED) {
                values[i] += streams[stream][i];
            }
            #pragma unroll
            for (int source = 0; source < STREAMS && KIND == MHC; source++) {
                values[i] += mix[source * STREAMS + stream] * streams[source][i];
            }
        }
        store_float4(x + stream * N_EMBD, values);
    }
}
