// The part of sampling that reads the whole vocabulary: the log of the softmax's denominator, and a
// short list, in no order, that holds the `wanted` largest logits. A block takes a row.
//
// Each thread finds the largest of its share. The wanted-th largest of those is a floor that at least
// `wanted` logits reach, and seldom many more. A count above CAPACITY means that the list is incomplete.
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

extern "C" __global__ void __launch_bounds__(THREADS) topk_logits(const __grid_constant__ Args a) {
    __shared__ float scratch[2][32];
    __shared__ int count;
    const float* logits = a.logits + (size_t)blockIdx.x * a.vocab_size;
    TopkList& list = a.lists[blockIdx.x];
    if (threadIdx.x == 0) count = 0;
    await_previous_kernel();

    float own = -3e38f, total = 0.f;
    _Pragma("unroll 16") for (int i = threadIdx.x; i < a.vocab_size; i += THREADS) {
        const float logit = logits[i], smaller = fast_exp2(-LOG2_E * fabsf(logit - own));
        total = logit > own ? total * smaller + 1.f : total + smaller, own = fmaxf(own, logit);
    }
    const float top = block_max(own, scratch[0]);
    total = block_sum(total * fast_exp2(LOG2_E * (own - top)), scratch[1]);

    u32 floor = a.top_k == 1 ? sort_key(top) : 0;
    for (u32 bit = 1u << 31; bit && a.top_k > 1; bit >>= 1)
        if (__syncthreads_count(sort_key(own) >= (floor | bit)) >= a.top_k) floor |= bit;
    constexpr int BATCH = 16;  // loads in flight
    for (int first = threadIdx.x; first < a.vocab_size && sort_key(own) >= floor; first += BATCH * THREADS) {
        float v[BATCH];
        UNROLL for (int j = 0; j < BATCH; j++) v[j] = logits[min(first + j * THREADS, a.vocab_size - 1)];
        UNROLL for (int j = 0; j < BATCH; j++) {
            if (first + j * THREADS >= a.vocab_size || sort_key(v[j]) < floor) continue;
            const int at = atomicAdd(&count, 1);
            if (at < CAPACITY) list.token_ids[at] = first + j * THREADS, list.logits[at] = v[j];
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) list.count = count, list.logsumexp = top + logf(total);
}
