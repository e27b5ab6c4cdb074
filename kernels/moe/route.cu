// Turns a router's logits into each row's top-k experts and their weights.
//
// A row (x) has two blocks (y). In the first, a thread takes an expert and counts those that beat
// it, unless a table names the experts. The second norms the row for the experts, and finishes the
// shared expert's gate.
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;           // of the router, and of the shared expert's gate if any
    const float* x;                // [row][n_embd]
    const float* norm_weight;      // [n_embd], or null for an input that needs no norm
    const float* correction_bias;  // [expert]: e_score_correction_bias, or null
    const int* lookup_table;       // [token][lookup_width]: each token's experts, or null
    const int* tokens;             // [row], only with a lookup table
    float* normed;                 // [row][n_embd]
    int* topk_ids;                 // [row][top_k]
    float* topk_weights;           // [row][top_k]
    float* shared_expert_gates;    // [row]
    int n_embd;
    int top_k;
    int lookup_width;
    int scoring;
    int renormalize;  // whether the top-k weights are made to sum to 1
    int num_groups;
    int topk_groups;
    float logit_scale;   // a first factor on the logits
    float routed_scale;  // a last factor on the weights
    float eps;
};

// The order of the matrices in `Args::results`.
enum { MATRIX_ROUTER, MATRIX_SHARED_GATE };

// The values of `Args::scoring`.
enum { SOFTMAX = 1, SIGMOID = 2, SQRT_SOFTPLUS = 4 };

// Returns the score of this thread's expert. The whole block calls this.
__forceinline__ float score_of(float logit, int scoring, float (*scratch)[WARP_SIZE]) {
    if (scoring == SIGMOID) {
        return sigmoid(logit);
    }
    if (scoring == SQRT_SOFTPLUS) {
        return sqrtf(fmaxf(logit, 0.f) + log1pf(expf(-fabsf(logit))));
    }
    const float power = expf(logit - block_max(logit, scratch[0]));
    return power / block_sum(power, scratch[1]);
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

// Returns `rank_among` of this thread's key if that is under `top_k`, and else at least `top_k`.
// The whole warp calls this. Each lane looks after every 32nd key.
__forceinline__ int rank_if_top(const u32* keys, int count, int top_k) {
    const int lane = threadIdx.x % WARP_SIZE;
    u32 lane_keys[WARPS];
    u32 lane_best = 0;
    #pragma unroll
    for (int i = 0; i < WARPS; i++) {
        const int index = i * WARP_SIZE + lane;
        lane_keys[i] = index < count ? keys[index] : 0;
        lane_best = lane_keys[i] > lane_best ? lane_keys[i] : lane_best;
    }

    // The lanes' best keys alone rule out nearly all others.
    const u32 key = keys[threadIdx.x];
    int better_lanes = 0;
    #pragma unroll
    for (int other = 0; other < WARP_SIZE; other++) {
        better_lanes += __shfl_sync(FULL_MASK, lane_best, other) > key ? 1 : 0;
    }

    // The warp ranks each of its remaining keys together.
    int rank = top_k;
    u32 candidates = __ballot_sync(FULL_MASK, threadIdx.x < count && better_lanes < top_k);
    for (; candidates != 0; candidates &= candidates - 1) {
        const int candidate = threadIdx.x - lane + __ffs(candidates) - 1;
        const u32 candidate_key = keys[candidate];
        int beaten_by = 0;
        #pragma unroll
        for (int i = 0; i < WARPS; i++) {
            const bool wins_tie = lane_keys[i] == candidate_key && i * WARP_SIZE + lane < candidate;
            const bool beats = lane_keys[i] > candidate_key || wins_tie;
            beaten_by += __popc(__ballot_sync(FULL_MASK, beats));
        }
        rank = candidate == threadIdx.x ? beaten_by : rank;
    }
    return rank;
}

// Takes the row's experts from the lookup table, and weighs them by their scores. The whole block
// calls this, each thread with its expert's score.
__forceinline__ void look_up(const Args& args, int num_experts, float score, float* scratch) {
    __shared__ float scores[THREADS];
    scores[threadIdx.x] = score;
    __syncthreads();

    const int row = blockIdx.x;
    const int rank = threadIdx.x;
    int expert = 0;
    float weight = 0.f;
    if (rank < args.top_k) {
        const int* listed = args.lookup_table + (size_t)args.tokens[row] * args.lookup_width;
        // The host has checked the table, but a streamed one is read from the file again.
        expert = min(max(listed[rank % args.lookup_width], 0), num_experts - 1);
        weight = scores[expert];
    }
    if (args.renormalize) {
        weight /= block_sum(weight, scratch) + 1e-20f;
    }
    if (rank < args.top_k) {
        args.topk_ids[row * args.top_k + rank] = expert;
        args.topk_weights[row * args.top_k + rank] = args.routed_scale * weight;
    }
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
    const float logit = is_expert ? rounded_mul(args.logit_scale, select_of_four(logits, expert))
                                  : minus_infinity();
    float score = score_of(logit, args.scoring, scratch);
    if (args.lookup_table) {
        look_up(args, num_experts, score, scratch[2]);
        return;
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

    const int rank = rank_if_top(keys, num_experts, args.top_k);
    if (args.renormalize) {
        score /= block_sum(rank < args.top_k ? score : 0.f, scratch[2]) + 1e-20f;
    }
    if (rank < args.top_k) {
        args.topk_ids[row * args.top_k + rank] = expert;
        args.topk_weights[row * args.top_k + rank] = args.routed_scale * score;
    }
}
