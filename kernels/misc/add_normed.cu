// Adds a branch's RMS-normed output to the residual stream, and zeroes that output for the next
// branch. Several branches' outputs are each normed, and then their sum is.
//
// A block takes a token. Its threads keep the row in registers, so each value is read once.
//
// Parameters: COLUMNS, BRANCHES.
#include "common.cuh"

struct Args {
    float* outputs[BRANCHES];               // [tokens][COLUMNS]
    const float* branch_weights[BRANCHES];  // [COLUMNS], only if there are several branches
    const float* weight;                    // [COLUMNS]
    const float* stream_scale;              // one factor on the whole stream, or null
    float* x;                               // [tokens][COLUMNS]
    float eps;
    int padding;
};

constexpr int ROUNDS = ceil_div(COLUMNS, 4 * THREADS);

// A thread's share of a row. Values past the row's end are zero.
struct RowShare {
    float values[4 * ROUNDS] = {};

    static __forceinline__ int column(int round) {
        return 4 * (round * THREADS + threadIdx.x);
    }

    __forceinline__ void load(const float* row) {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (column(round) < COLUMNS) {
                load_float4(values + 4 * round, row + column(round));
            }
        }
    }

    __forceinline__ void store(float* row) const {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (column(round) < COLUMNS) {
                store_float4(row + column(round), values + 4 * round);
            }
        }
    }

    // Adds rms_norm(term) * weights. The whole block calls this, with `scratch` for `block_sum`.
    __forceinline__ void add_normed(const RowShare& term, const RowShare& weights, float eps,
                                    float* scratch) {
        float sum_squares = 0.f;
        #pragma unroll
        for (int i = 0; i < 4 * ROUNDS; i++) {
            sum_squares += term.values[i] * term.values[i];
        }
        const float inv_rms = rsqrtf(block_sum(sum_squares, scratch) / COLUMNS + eps);
        #pragma unroll
        for (int i = 0; i < 4 * ROUNDS; i++) {
            values[i] += term.values[i] * inv_rms * weights.values[i];
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    add_normed(const __grid_constant__ Args args) {
    __shared__ float scratch[BRANCHES + 1][WARP_SIZE];
    const size_t row_offset = (size_t)blockIdx.x * COLUMNS;

    // No kernel writes the weights, so they can load while the previous one still runs.
    RowShare weights;
    RowShare branch_weights[BRANCHES];
    weights.load(args.weight);
    if (BRANCHES > 1) {
        #pragma unroll
        for (int branch = 0; branch < BRANCHES; branch++) {
            branch_weights[branch].load(args.branch_weights[branch]);
        }
    }
    const float stream_scale = args.stream_scale ? *args.stream_scale : 1.f;
    await_previous_kernel();
    allow_next_kernel();

    RowShare x;
    RowShare outputs[BRANCHES];
    x.load(args.x + row_offset);
    #pragma unroll
    for (int branch = 0; branch < BRANCHES; branch++) {
        outputs[branch].load(args.outputs[branch] + row_offset);
    }

    RowShare sum;
    #pragma unroll
    for (int branch = 0; branch < BRANCHES; branch++) {
        RowShare{}.store(args.outputs[branch] + row_offset);
        if (BRANCHES > 1) {
            sum.add_normed(outputs[branch], branch_weights[branch], args.eps, scratch[branch]);
        } else {
            sum = outputs[branch];
        }
    }

    x.add_normed(sum, weights, args.eps, scratch[BRANCHES]);
    #pragma unroll
    for (int i = 0; i < 4 * ROUNDS; i++) {
        x.values[i] *= stream_scale;
    }
    x.store(args.x + row_offset);
}
