// From a router's products to picks and weights. A row (x) has two blocks (y).
// In the first, a thread takes an expert and counts those that beat it. The second norms the row for the experts.
#include "linear.cuh"

struct Args {
    Products products;  // of the router, and of the valve if there is one
    const float* x;
    const float* norm;
    const float* favour;  // or null
    float* normed;
    int* picks;
    float* weights;
    float* valves;
    int width, used, sigmoid, normalise, groups, groups_used;
    float scale, eps;
};

__forceinline__ float logistic(float value) { return 1.f / (1.f + expf(-value)); }

__forceinline__ void norm_row(const Args& a, float* scratch) {
    const size_t first = (size_t)blockIdx.x * a.width;
    float squares = 0.f, v[4], w[4];
    _Pragma("unroll 4") for (int at = 4 * threadIdx.x; at < a.width; at += 4 * THREADS) {
        load_four(v, a.x + first + at);
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i];
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / a.width + a.eps);
    _Pragma("unroll 4") for (int at = 4 * threadIdx.x; at < a.width; at += 4 * THREADS) {
        load_four(v, a.x + first + at), load_four(w, a.norm + at);
        UNROLL for (int i = 0; i < 4; i++) v[i] *= factor * w[i];
        store_four(a.normed + first + at, v);
    }
}

// The lower index wins a tie, and even NaNs have an order, so every place is taken exactly once.
__forceinline__ int place_among(const u32* keys, int count, int own) {
    int ahead = 0;
    _Pragma("unroll 8") for (int i = 0; i < count; i++) ahead += keys[i] > keys[own] || (keys[i] == keys[own] && i < own);
    return ahead;
}

__forceinline__ bool in_a_used_group(const Args& a, int experts, float merit) {
    __shared__ float merits[THREADS];
    __shared__ u32 worth[THREADS];
    const int size = experts / a.groups;
    merits[threadIdx.x] = merit;
    __syncthreads();
    if (threadIdx.x < a.groups) {
        float best = minus_infinity(), second = best;
        for (int i = threadIdx.x * size; i < (threadIdx.x + 1) * size; i++)
            second = fmaxf(second, fminf(best, merits[i])), best = fmaxf(best, merits[i]);
        worth[threadIdx.x] = rank_of(size > 1 ? best + second : best);
    }
    __syncthreads();
    return threadIdx.x < experts && place_among(worth, a.groups, threadIdx.x / size) < a.groups_used;
}

extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Args a) {
    __shared__ float scratch[3][32];
    __shared__ u32 keys[THREADS];
    const int experts = a.products.matrices[0].rows, expert = threadIdx.x, row = blockIdx.x;
    const bool real = expert < experts;
    await_previous_kernel();
    admit_next_kernel();
    float v[4] = {};
    if (blockIdx.y) {
        if (threadIdx.x == 0 && a.products.matrices[1].rows) a.products.load(v, row, 1, 0), a.valves[row] = logistic(v[0]);
        return norm_row(a, scratch[0]);
    }
    if (real) a.products.load(v, row, 0, expert / 4 * 4);
    const float logit = !real ? minus_infinity() : expert % 4 == 0 ? v[0] : expert % 4 == 1 ? v[1] : expert % 4 == 2 ? v[2] : v[3];
    float score = a.sigmoid ? logistic(logit) : expf(logit - block_max(logit, scratch[0]));
    if (!a.sigmoid) score /= block_sum(score, scratch[1]);

    // Logits keep apart what scores would round together.
    const float merit = a.favour && real ? score + a.favour[expert] : a.groups > 1 ? score : logit;
    const bool allowed = a.groups == 1 || in_a_used_group(a, experts, merit);
    keys[expert] = allowed ? rank_of(merit) : 0;
    __syncthreads();
    const int rank = real ? place_among(keys, experts, expert) : a.used;
    if (a.normalise) score /= block_sum(rank < a.used ? score : 0.f, scratch[2]) + 1e-20f;
    if (rank < a.used) a.picks[row * a.used + rank] = expert, a.weights[row * a.used + rank] = a.scale * score;
}
