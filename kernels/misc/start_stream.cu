// Scales the embeddings that start the residual stream, and zeroes the branches' outputs, which
// have the same size. A thread takes a group of four values.
//
// Parameters: MAX_BRANCHES.
#include "common.cuh"

struct Args {
    float4* x;
    float4* outputs[MAX_BRANCHES];  // Those that the model lacks are null.
    int num_groups;
    float scale;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    start_stream(const __grid_constant__ Args args) {
    const int group = blockIdx.x * THREADS + threadIdx.x;
    await_previous_kernel();
    allow_next_kernel();
    if (group >= args.num_groups) {
        return;
    }

    const float4 x = args.x[group];
    const float scale = args.scale;
    args.x[group] = make_float4(scale * x.x, scale * x.y, scale * x.z, scale * x.w);
    #pragma unroll
    for (int branch = 0; branch < MAX_BRANCHES; branch++) {
        if (args.outputs[branch]) {
            args.outputs[branch][group] = make_float4(0.f, 0.f, 0.f, 0.f);
        }
    }
}
