// Does the part of sampling that reads the whole vocabulary. It finds the logits' logsumexp, and an
// unordered list that includes the `top_k` largest of them. A block takes a row.
//
// Each thread finds the maximum of its share. The k-th largest of those maxima is a threshold that
// at least k logits reach, and seldom many more. A count above CAPACITY means that the list is
// incomplete.
//
// Parameters: CAPACITY.
#include "common.cuh"

struct TopkList {
    int count;
    float logsumexp;
    int token_ids[CAPACITY];
    float logits[CAPACITY];
};

struct Args {
    const float* logits;  // [rows][vocab_size]
    TopkList* lists;      // [rows]
    int vocab_size;
    int top_k;
};

constexpr int LOADS_IN_FLIGHT = 16;

extern "C" __global__ void __launch_bounds__(THREADS)
    topk_logits(const __grid_constant__ Args args) {
    __shared__ float scratch[2][WARP_SIZE];
    __shared__ int count;
    const float* logits = args.logits + (size_t)blockIdx.x * args.vocab_size;
    TopkList& list = args.lists[blockIdx.x];
    if (threadIdx.x == 0) {
        count = 0;
    }
    await_previous_kernel();

    // This is an online softmax: the sum is always relative to the maximum so far.
    float thread_max = -3e38f;
    float thread_sum = 0.f;
    #pragma unroll 16
    for (int token = threadIdx.x; token < args.vocab_size; token += THREADS) {
        const float logit = logits[token];
        const float ratio = fast_exp2(-LOG2_E * fabsf(logit - thread_max));
        thread_sum = logit > thread_max ? thread_sum * ratio + 1.f : thread_sum + ratio;
        thread_max = fmaxf(thread_max, logit);
    }
    const float row_max = block_max(thread_max, scratch[0]);
    thread_sum *= fast_exp2(LOG2_E * (thread_max - row_max));
    const float row_sum = block_sum(thread_sum, scratch[1]);

    // The threshold is a sort key. A binary search finds it, from the top bit down.
    u32 threshold = args.top_k == 1 ? sort_key(row_max) : 0;
    for (u32 bit = 1u << 31; bit != 0 && args.top_k > 1; bit >>= 1) {
        const int reached = __syncthreads_count(sort_key(thread_max) >= (threshold | bit));
        if (reached >= args.top_k) {
            threshold |= bit;
        }
    }

    // Only threads whose maximum reaches the threshold read their share again.
    for (int first = threadIdx.x; first < args.vocab_size && sort_key(thread_max) >= threshold;
         first += LOADS_IN_FLIGHT * THREADS) {
        float loaded[LOADS_IN_FLIGHT];
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            loaded[i] = logits[min(first + i * THREADS, args.vocab_size - 1)];
        }
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            const int token = first + i * THREADS;
            if (token >= args.vocab_size || sort_key(loaded[i]) < threshold) {
                continue;
            }
            const int index = atomicAdd(&count, 1);
            if (index < CAPACITY) {
                list.token_ids[index] = token;
                list.logits[index] = loaded[i];
            }
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        list.count = count;
        list.logsumexp = row_max + logf(row_sum);
    }
}
