// Merges the partial results that `attention` has left for the splits of its keys, and writes the
// output. It follows that kernel if MERGES_APART.
//
// x and y are as there. A block takes one slice of one query's values (z), four to a lane. Its
// warps take the splits in turn, so that all the loads overlap, and are then added in a fixed
// order.
//
// Parameters: those of work.cuh; GATED.
#include "attention/work.cuh"

struct Args {
    Work work;
};

constexpr int SLICE_DIMS = 4 * WARP_SIZE;
constexpr int SLICES = ceil_div(HEAD_DIM, SLICE_DIMS);

// A lane's four values of a softmax over some of the keys.
struct Partial {
    float4 values;
    float row_max;
    float row_sum;

    __forceinline__ void add(const Partial& other) {
        const float new_max = fmaxf(row_max, other.row_max);
        const float own_scale = fast_exp2(row_max - new_max);
        const float other_scale = fast_exp2(other.row_max - new_max);
        row_max = new_max;
        row_sum = row_sum * own_scale + other.row_sum * other_scale;
        values.x = values.x * own_scale + other.values.x * other_scale;
        values.y = values.y * own_scale + other.values.y * other_scale;
        values.z = values.z * own_scale + other.values.z * other_scale;
        values.w = values.w * own_scale + other.values.w * other_scale;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_merge(const __grid_constant__ Args args) {
    constexpr int BATCH = 9;  // With 8 warps, one batch covers half of 132 multiprocessors.
    __shared__ Partial by_warp[WARPS][WARP_SIZE];
    const Work& work = args.work;
    const Task task(work);
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int query = blockIdx.z / SLICES;
    // Lanes past the head's end repeat its last values, and write nothing.
    const int lane_dim = blockIdx.z % SLICES * SLICE_DIMS + 4 * lane;
    const int dim = min(lane_dim, HEAD_DIM - 4);
    await_previous_kernel();
    allow_next_kernel();
    if (task.splits == 1 || query >= task.queries) {  // A lone split has written the output.
        return;
    }

    float gates[4] = {1.f, 1.f, 1.f, 1.f};
    if (GATED) {
        load_float4(gates, work.gates + task.offset_of(query) + dim);
    }
    Partial total = {make_float4(0.f, 0.f, 0.f, 0.f), EMPTY_ROW_MAX, 0.f};
    for (int first = warp; first < task.splits; first += BATCH * WARPS) {
        Partial batch[BATCH];
        #pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float* partial = partial_of(work, min(first + i * WARPS, task.splits - 1), query);
            const float2 stats = __ldcg((const float2*)(partial + HEAD_DIM));
            batch[i] = {__ldcg((const float4*)(partial + dim)), stats.x, stats.y};
        }
        #pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * WARPS < task.splits) {
                total.add(batch[i]);
            }
        }
    }

    by_warp[warp][lane] = total;
    __syncthreads();
    if (warp > 0 || lane_dim >= HEAD_DIM) {
        return;
    }
    for (int other = 1; other < WARPS; other++) {
        total.add(by_warp[other][lane]);
    }
    float out[4] = {total.values.x, total.values.y, total.values.z, total.values.w};
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        out[i] = out[i] / total.row_sum * gates[i];
    }
    store_float4(work.out + task.offset_of(query) + dim, out);
}
