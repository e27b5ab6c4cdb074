// From a router's products to picks and weights. A row (x) has two blocks (y).
// In the first, a thread takes an expert and counts those that beat it. The second norms the row for the experts.
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;           // of the router, and of the shared expert's gate if any
    const float* x;                // [row][n_embd]
    const float* norm_weight;      // [n_embd]
    const float* correction_bias;  // [expert]: e_score_correction_bias, or null
    float* normed;                 // [row][n_embd]
    int* topk_ids;                 // [row][top_k]
    float* topk_weights;           // [row][top_k]
    float* shared_expert_gates;    // [row]
    int n_embd;
    int top_k;
    int sigmoid;                   // whether scores are sigmoids, rather than a softmax
    int renormalize;               // whether the top-k weights are made to sum to 1
    int num_groups;
    int topk_groups;
    float routed_scale;            // a last factor on the weights
    float eps;
};

__forceinline__ float logistic(float value) { return 1.f / (1.f + expf(-value)); }

__forceinline__ void norm_row(const Args& a, float* scratch) {
    const size_t first = (size_t)blockIdx.x * a.n_embd;
    float squares = 0.f, v[4], w[4];
    _Pragma("unroll 4") for (int at = 4 * threadIdx.x; at < a.n_embd; at += 4 * THREADS) {
        load_float4(v, a.x + first + at);
        UNROLL for (int i = 0; i < 4; i++) squares += v[i] * v[i];
    }
    const float factor = rsqrtf(block_sum(squares, scratch) / a.n_embd + a.eps);
    _Pragma("unroll 4") for (int at = 4 * threadIdx.x; at < a.n_embd; at += 4 * THREADS) {
        load_float4(v, a.x + first + at), load_float4(w, a.norm_weight + at);
        UNROLL for (int i = 0; i < 4; i++) v[i] *= factor * w[i];
        store_float4(a.normed + first + at, v);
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
    const int size = experts / a.num_groups;
    merits[threadIdx.x] = merit;
    __syncthreads();
    if (threadIdx.x < a.num_groups) {
        float best = minus_infinity(), second = best;
        for (int i = threadIdx.x * size; i < (threadIdx.x + 1) * size; i++)
            second = fmaxf(second, fminf(best, merits[i])), best = fmaxf(best, merits[i]);
        worth[threadIdx.x] = sort_key(size > 1 ? best + second : best);
    }
    __syncthreads();
    return threadIdx.x < experts && place_among(worth, a.num_groups, threadIdx.x / size) < a.topk_groups;
}

extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Args a) {
    __shared__ float scratch[3][32];
    __shared__ u32 keys[THREADS];
    const int experts = a.results.matrices[0].rows, expert = threadIdx.x, row = blockIdx.x;
    const bool real = expert < experts;
    await_previous_kernel();
    allow_next_kernel();
    float v[4] = {};
    if (blockIdx.y) {
        if (threadIdx.x == 0 && a.results.matrices[1].rows) load_results(v, a.results, row, 1, 0), a.shared_expert_gates[row] = logistic(v[0]);
        return norm_row(a, scratch[0]);
    }
    if (real) load_results(v, a.results, row, 0, expert / 4 * 4);
    const float logit = !real ? minus_infinity() : expert % 4 == 0 ? v[0] : expert % 4 == 1 ? v[1] : expert % 4 == 2 ? v[2] : v[3];
    float score = a.sigmoid ? logistic(logit) : expf(logit - block_max(logit, scratch[0]));
    if (!a.sigmoid) score /= block_sum(score, scratch[1]);

    // Logits keep apart what scores would round together.
    const float merit = a.correction_bias && real ? score + a.correction_bias[expert] : a.num_groups > 1 ? score : logit;
    const bool allowed = a.num_groups == 1 || in_a_used_group(a, experts, merit);
    keys[expert] = allowed ? sort_key(merit) : 0;
    __syncthreads();
    const int rank = real ? place_among(keys, experts, expert) : a.top_k;
    if (a.renormalize) score /= block_sum(rank < a.top_k ? score : 0.f, scratch[2]) + 1e-20f;
    if (rank < a.top_k) a.topk_ids[row * a.top_k + rank] = expert, a.topk_weights[row * a.top_k + rank] = a.routed_scale * score;
}
