// Adds the experts' weighted outputs to the residual stream, one at a time and in order of their
// sorted positions. So the sum is the same however the experts are divided among launches.
// A thread takes four values (x) of a row (y).
//
// Parameters: TOP_K.
#include "common.cuh"

struct Args {
    const float* expert_outputs;  // [num_positions][n_embd], from `first_position` on
    const int* sorted_positions;  // [row][TOP_K], or null if they follow row and rank
    const float* topk_weights;    // [row][TOP_K]
    float* x;                     // [row][n_embd]: the residual stream
    int first_position;
    int num_positions;
    int n_embd;
    int padding;
};

extern "C" __global__ void __launch_bounds__(THREADS) combine(const __grid_constant__ Args args) {
    const int lane = threadIdx.x % WARP_SIZE;
    const int column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    const int topk_index = blockIdx.y * TOP_K + min(lane, TOP_K - 1);
    await_previous_kernel();
    allow_next_kernel();

    // In every warp, lane k first looks at the row's k-th expert, and finds its turn in the sum.
    const int position = args.sorted_positions
                             ? args.sorted_positions[topk_index] - args.first_position
                             : topk_index;
    const float weight = args.topk_weights[topk_index];
    const bool in_launch = lane < TOP_K && position >= 0 && position < args.num_positions;
    const int count = __popc(__ballot_sync(FULL_MASK, in_launch));
    if (count == 0) {
        return;
    }
    int turn = 0;
    #pragma unroll
    for (int k = 0; k < TOP_K; k++) {
        const int other = __shfl_sync(FULL_MASK, in_launch ? position : args.num_positions, k);
        turn += other < position ? 1 : 0;
    }

    // Threads past the row's end stay for now, because the shuffles need the whole warp.
    float* x = args.x + (size_t)blockIdx.y * args.n_embd + column;
    float sum[4];
    if (column < args.n_embd) {
        load_float4(sum, x);
    }
    float outputs[TOP_K][4];  // by turn
    float weights[TOP_K];
    #pragma unroll
    for (int k = 0; k < TOP_K; k++) {
        const u32 owners = __ballot_sync(FULL_MASK, in_launch && turn == k);
        const int owner = max(__ffs(owners) - 1, 0);
        const size_t source = __shfl_sync(FULL_MASK, position, owner);
        weights[k] = __shfl_sync(FULL_MASK, weight, owner);
        if (k < count && column < args.n_embd) {
            load_float4(outputs[k], args.expert_outputs + source * args.n_embd + column);
        }
    }
    if (column >= args.n_embd) {
        return;
    }

    #pragma unroll
    for (int k = 0; k < TOP_K; k++) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            if (k < count) {
                sum[i] = fmaf(weights[k], outputs[k][i], sum[i]);
            }
        }
    }
    store_float4(x, sum);
}
