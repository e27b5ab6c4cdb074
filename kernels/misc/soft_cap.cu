// Replaces each logit with cap * tanh(logit / cap). A thread takes a logit.
#include "common.cuh"

struct Args {
    float* logits;
    int count;
    float cap;
};

extern "C" __global__ void __launch_bounds__(THREADS) soft_cap(const __grid_constant__ Args args) {
    const int index = blockIdx.x * THREADS + threadIdx.x;
    await_previous_kernel();
    allow_next_kernel();
    if (index >= args.count) {
        return;
    }

    // An infinite logit comes from damaged weights, and must stay noticeable.
    const float logit = args.logits[index];
    if (-fabsf(logit) > minus_infinity()) {
        args.logits[index] = args.cap * tanhf(logit / args.cap);
    }
}
