// Adds experts' weighted results to the residual, one at a time and in the order in which they lie.
// So the sum is the same however the picks are dealt among launches. A thread takes four values (x) of a row (y).
#include "common.cuh"

struct Args {
    const float* expert_outputs;  // [num_positions][n_embd], from `first_position` on
    const int* sorted_positions;  // [row][TOP_K], or null for one row in order of rank
    const float* topk_weights;    // [row][TOP_K]
    float* x;                     // [row][n_embd]: the residual stream
    int first_position;
    int num_positions;
    int n_embd;
    int padding;
};

extern "C" __global__ void __launch_bounds__(THREADS) combine(const __grid_constant__ Args a) {
    const int lane = threadIdx.x % 32, column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    const int pick = blockIdx.y * TOP_K + min(lane, TOP_K - 1);
    await_previous_kernel();
    allow_next_kernel();
    const int spot = a.sorted_positions ? a.sorted_positions[pick] - a.first_position : lane;
    const float weight = a.topk_weights[pick];
    const bool here = lane < TOP_K && spot >= 0 && spot < a.num_positions;
    const int total = __popc(__ballot_sync(FULL_MASK, here));
    if (!total) return;
    int turn = 0;
    UNROLL for (int i = 0; i < TOP_K; i++) turn += __shfl_sync(FULL_MASK, here ? spot : a.num_positions, i) < spot;

    float v[TOP_K][4], w[TOP_K], sum[4];
    float* x = a.x + (size_t)blockIdx.y * a.n_embd + column;
    if (column < a.n_embd) load_float4(sum, x);
    UNROLL for (int i = 0; i < TOP_K; i++) {
        const int owner = max(__ffs(__ballot_sync(FULL_MASK, here && turn == i)) - 1, 0);
        const size_t from = __shfl_sync(FULL_MASK, spot, owner);
        w[i] = __shfl_sync(FULL_MASK, weight, owner);
        if (i < total && column < a.n_embd) load_float4(v[i], a.expert_outputs + from * a.n_embd + column);
    }
    if (column >= a.n_embd) return;
    UNROLL for (int i = 0; i < TOP_K; i++) UNROLL for (int c = 0; c < 4; c++)
        if (i < total) sum[c] = fmaf(w[i], v[i][c], sum[c]);
    store_float4(x, sum);
}
