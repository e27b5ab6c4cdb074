// Turns a router's logits into each row's top-k experts and their weights.
//
// A row (x) has two blocks (y). In the first, a thread takes an expert and counts those that beat
// it. The second norms the row for the experts, and finishes the shared expert's gate.
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;           // of the router, and of the shared expert's gate if any
    const float* x;                // [row][n_embd]
    const float* norm_weight;      // [n_embd], or null for an input that needs no norm
    const float* correction_bias;  // [expert]: e_score_correction_bias, or null
    float* normed;                 // [row][n_embd]
    int* topk_ids;                 // [row][top_k]
    float* topk_weights;           // [row][top_k]
    float* shared_expert_gates;    // [row]
    int n_embd;
    int top_k;
    int sigmoid;      // whether scores are sigmoids, rather than a softmax
    int renormalize;  // whether the top-k weights are made to sum to 1
    int num_groups;
    int topk_groups;
    float routed_scale;  // a last factor on the weights
    float eps;
};

// The order of the matrices in `Args::results`.
enum { MATRIX_ROUTER, MATRIX_SHARED_GATE };

__forceinline__ float sigmoid(float value) {
    return 1.f / (1.f + expf(-value));
}

// Writes the experts' input for the block's row.
__forceinline__ void norm_row(const Args& args, float* scratch) {
    const size_t row_offset = (size_t)blockIdx.x * args.n_embd;
    float sum_squares = 0.f;
    #pragma unroll 4
    for (int column = 4 * threadIdx.x; column < args.n_embd; column += 4 * THREADS) {
        float values[4];
        load_float4(values, args.x + row_offset + column);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
        }
    }
    const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / args.n_embd + args.eps);

    #pragma unroll 4
    for (int column = 4 * threadIdx.x; column < args.n_embd; column += 4 * THREADS) {
        float values[4];
        load_float4(values, args.x + row_offset + column);
        if (args.norm_weight) {
            float weights[4];
            load_float4(weights, args.norm_weight + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] *= inv_rms * weights[i];
            }
        }
        store_float4(args.normed + row_offset + column, values);
    }
}

// Returns values[index % 4]. A variable subscript would move the array out of registers.
__forceinline__ float select_of_four(const float (&values)[4], int index) {
    if (index % 4 == 0) {
        return values[0];
    }
    if (index % 4 == 1) {
        return values[1];
    }
    return index % 4 == 2 ? values[2] : values[3];
}

// Returns how many of `count` sort keys beat number `index`. The lower index wins a tie, and even
// NaNs have an order, so every rank is taken exactly once.
__forceinline__ int rank_among(const u32* keys, int count, int index) {
    int rank = 0;
    #pragma unroll 8
    for (int i = 0; i < count; i++) {
        const bool beats = keys[i] > keys[index] || (keys[i] == keys[index] && i < index);
        rank += beats ? 1 : 0;
    }
    return rank;
}

// Returns whether this thread's expert is in one of the `topk_groups` best groups. A group's score
// is the sum of its two best. The whole block calls this.
__forceinline__ bool in_top_group(const Args& args, int num_experts, float choice_score) {
    __shared__ float scores[THREADS];
    __shared__ u32 group_keys[THREADS];
    const int group_size = num_experts / args.num_groups;
    scores[threadIdx.x] = choice_score;
    __syncthreads();
    if (threadIdx.x < args.num_groups) {
        float best = minus_infinity();
        float second = minus_infinity();
        for (int i = threadIdx.x * group_size; i < (threadIdx.x + 1) * group_size; i++) {
            second = fmaxf(second, fminf(best, scores[i]));
            best = fmaxf(best, scores[i]);
        }
        group_keys[threadIdx.x] = sort_key(group_size > 1 ? best + second : best);
    }
    __syncthreads();
    if (threadIdx.x >= num_experts) {
        return false;
    }
    return rank_among(group_keys, args.num_groups, threadIdx.x / group_size) < args.topk_groups;
}

extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Args args) {
    __shared__ float scratch[3][WARP_SIZE];
    __shared__ u32 keys[THREADS];
    const int num_experts = args.results.matrices[MATRIX_ROUTER].rows;
    const int expert = threadIdx.x;
    const int row = blockIdx.x;
    const bool is_expert = expert < num_experts;
    await_previous_kernel();
    allow_next_kernel();

    float logits[4] = {};
    if (blockIdx.y != 0) {
        if (threadIdx.x == 0 && args.results.matrices[MATRIX_SHARED_GATE].rows != 0) {
            load_results(logits, args.results, row, MATRIX_SHARED_GATE, 0);
            args.shared_expert_gates[row] = sigmoid(logits[0]);
        }
        norm_row(args, scratch[0]);
        return;
    }

    if (is_expert) {
        load_results(logits, args.results, row, MATRIX_ROUTER, expert / 4 * 4);
    }
    const float logit = !is_expert ? minus_infinity() : select_of_four(logits, expert);
    float score = args.sigmoid ? sigmoid(logit) : expf(logit - block_max(logit, scratch[0]));
    if (!args.sigmoid) {
        score /= block_sum(score, scratch[1]);
    }

    // Where it can, the choice goes by logits, which keep apart what scores would round together.
    float choice_score;
    if (args.correction_bias && is_expert) {
        choice_score = score + args.correction_bias[expert];
    } else {
        choice_score = args.num_groups > 1 ? score : logit;
    }
    const bool allowed = args.num_groups == 1 || in_top_group(args, num_experts, choice_score);
    keys[expert] = allowed ? sort_key(choice_score) : 0;
    __syncthreads();

    const int rank = is_expert ? rank_among(keys, num_experts, expert) : args.top_k;
    if (args.renormalize) {
        score /= block_sum(rank < args.top_k ? score : 0.f, scratch[2]) + 1e-20f;
    }
    if (rank < args.top_k) {
        args.topk_ids[row * args.top_k + rank] = expert;
        args.topk_weights[row * args.top_k + rank] = args.routed_scale * score;
    }
}
