// Adds experts' weighted results to the residual, one at a time and in the order in which they lie.
// So the sum is the same however the picks are dealt among launches. A thread takes four values (x) of a row (y).
#include "common.cuh"

struct Args {
    const float* results;  // [count][width], from spot `first` on
    const int* spots;      // [row][USED], or null for one row in order of rank
    const float* weights;
    float* x;
    int first, count, width, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) add_picks(const __grid_constant__ Args a) {
    const int lane = threadIdx.x % 32, column = 4 * (blockIdx.x * THREADS + threadIdx.x);
    const int pick = blockIdx.y * USED + min(lane, USED - 1);
    await_previous_kernel();
    admit_next_kernel();
    const int spot = a.spots ? a.spots[pick] - a.first : lane;
    const float weight = a.weights[pick];
    const bool here = lane < USED && spot >= 0 && spot < a.count;
    const int total = __popc(__ballot_sync(ALL_LANES, here));
    if (!total) return;
    int turn = 0;
    UNROLL for (int i = 0; i < USED; i++) turn += __shfl_sync(ALL_LANES, here ? spot : a.count, i) < spot;

    float v[USED][4], w[USED], sum[4];
    float* x = a.x + (size_t)blockIdx.y * a.width + column;
    if (column < a.width) load_four(sum, x);
    UNROLL for (int i = 0; i < USED; i++) {
        const int owner = max(__ffs(__ballot_sync(ALL_LANES, here && turn == i)) - 1, 0);
        const size_t from = __shfl_sync(ALL_LANES, spot, owner);
        w[i] = __shfl_sync(ALL_LANES, weight, owner);
        if (i < total && column < a.width) load_four(v[i], a.results + from * a.width + column);
    }
    if (column >= a.width) return;
    UNROLL for (int i = 0; i < USED; i++) UNROLL for (int c = 0; c < 4; c++)
        if (i < total) sum[c] = fmaf(w[i], v[i][c], sum[c]);
    store_four(x, sum);
}
