// The epilogue of the QKV projection. It norms and rotates q and k, writes q out, and writes k and
// v to the KV cache.
//
// A warp takes one head (x) of one token (y), and a lane takes four values at a time. If GATED,
// each head of q is followed by as many gates, whose sigmoids further warps write out.
//
// Parameters: HEADS, KV_HEADS, HEAD_DIM, ROPE_NEOX, ENTRY_BYTES, KV_Q8, and ROPE_DIM, which is 0
// for no RoPE; GATED, NORM_SPANS_HEADS, V_FROM_K and V_NORM, as `GqaDims` describes them.
#include "attention/kv.cuh"
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;  // of q, k and, unless V_FROM_K, v
    Rope rope;
    const float* qk_norm_weights[2];  // for q and for k, or null
    float* q;                         // [tokens][HEADS][HEAD_DIM]
    float eps;
    int padding;
    float* gates;  // [tokens][HEADS][HEAD_DIM], only if GATED
};

constexpr int WARP_VALUES = 4 * WARP_SIZE;
constexpr int ROUNDS = ceil_div(HEAD_DIM, WARP_VALUES);
constexpr int QKV_HEADS = HEADS + 2 * KV_HEADS;
constexpr int ENTRY_VALUES = 2 * KV_HEADS * HEAD_DIM;

// Returns value i of a head after RoPE.
__forceinline__ float rotated(const float* head, int i, const float2* cos_sin) {
    if (ROPE_DIM < HEAD_DIM && i >= ROPE_DIM) {
        return head[i];
    }
    constexpr int PAIR_DISTANCE = ROPE_NEOX && ROPE_DIM ? ROPE_DIM / 2 : 1;
    const bool is_second = i / PAIR_DISTANCE % 2;
    const int first = is_second ? i - PAIR_DISTANCE : i;
    const float2 pair = make_float2(head[first], head[first + PAIR_DISTANCE]);
    const int frequency = ROPE_NEOX ? first : first / 2;
    const float2 result = rotate(pair, cos_sin[frequency]);
    return is_second ? result.y : result.x;
}

// Returns the first row of a head in its matrix.
__forceinline__ int head_start(int which, int head) {
    return (GATED && which == MATRIX_Q ? 2 * head : head) * HEAD_DIM;
}

// Returns the mean square over all heads of q or of k. The whole block calls this.
__forceinline__ float mean_square_of_heads(const Args& args, int token, int which, float* scratch) {
    const int size = (which == MATRIX_Q ? HEADS : KV_HEADS) * HEAD_DIM;
    float sum_squares = 0.f;
    for (int index = 4 * threadIdx.x; index < size; index += 4 * THREADS) {
        const int row = head_start(which, index / HEAD_DIM) + index % HEAD_DIM;
        float values[4];
        load_results(values, args.results, token, which, row);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
        }
    }
    return block_sum(sum_squares, scratch) / size;
}

// Writes the sigmoids of one head's gates. The whole warp calls this.
__forceinline__ void store_gates(const Args& args, int token, int head) {
    for (int dim = threadIdx.x % WARP_SIZE * 4; dim < HEAD_DIM; dim += WARP_VALUES) {
        float gates[4];
        load_results(gates, args.results, token, MATRIX_Q, (2 * head + 1) * HEAD_DIM + dim);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            gates[i] = 1.f / (1.f + fast_exp2(-LOG2_E * gates[i]));
        }
        store_float4(args.gates + ((size_t)token * HEADS + head) * HEAD_DIM + dim, gates);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rope_store(const __grid_constant__ Args args) {
    __shared__ __align__(16) float staged_heads[WARPS][HEAD_DIM];
    const int lane = threadIdx.x % WARP_SIZE;
    // Warps take the heads of q, then those of k, those of v, and the gates.
    const int qkv_head = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
    const int token = blockIdx.y;
    const float2* cos_sin = args.rope.cos_sin + token * (ROPE_DIM / 2);
    u8* entry = entry_to_write(args.rope, args.rope.slot_mapping[token], ENTRY_BYTES);
    await_previous_kernel();
    allow_next_kernel();
    float q_mean_square = 0.f;
    float k_mean_square = 0.f;
    if constexpr (NORM_SPANS_HEADS) {
        __shared__ float warp_sums[2][WARPS];
        q_mean_square = mean_square_of_heads(args, token, MATRIX_Q, warp_sums[0]);
        k_mean_square = mean_square_of_heads(args, token, MATRIX_K, warp_sums[1]);
    }
    if (qkv_head >= QKV_HEADS) {
        if (GATED && qkv_head < QKV_HEADS + HEADS) {
            store_gates(args, token, qkv_head - QKV_HEADS);
        }
        return;
    }

    // The index of the matrix is the number of starts that `qkv_head` has passed.
    const int which = (qkv_head >= HEADS) + (qkv_head >= HEADS + KV_HEADS);
    const int head = which == MATRIX_Q ? qkv_head : (qkv_head - HEADS) % KV_HEADS;
    const bool is_q_or_k = which < MATRIX_V;
    const float* norm_weight = is_q_or_k ? args.qk_norm_weights[which] : nullptr;
    const int first_weight = NORM_SPANS_HEADS ? head * HEAD_DIM : 0;
    const int source = V_FROM_K && which == MATRIX_V ? MATRIX_K : which;

    // The head goes through shared memory, because RoPE pairs values that different lanes load.
    float* staged = staged_heads[threadIdx.x / WARP_SIZE];
    float sum_squares = 0.f;
    for (int dim = 4 * lane; dim < HEAD_DIM; dim += WARP_VALUES) {
        float values[4];
        load_results(values, args.results, token, source, head_start(which, head) + dim);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += values[i] * values[i];
            values[i] *= norm_weight ? norm_weight[first_weight + dim + i] : 1.f;
        }
        store_float4(staged + dim, values);
    }
    float inv_rms = 1.f;
    if (NORM_SPANS_HEADS && norm_weight) {
        inv_rms = rsqrtf((which == MATRIX_Q ? q_mean_square : k_mean_square) + args.eps);
    } else if (norm_weight || (V_NORM && which == MATRIX_V)) {
        inv_rms = rsqrtf(warp_sum(sum_squares) / HEAD_DIM + args.eps);
    }
    __syncwarp();

    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int dim = WARP_VALUES * round + 4 * lane;
        const bool in_range = dim < HEAD_DIM;
        float values[4] = {};
        if (in_range) {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] =
                    inv_rms * (is_q_or_k ? rotated(staged, dim + i, cos_sin) : staged[dim + i]);
            }
        }
        if (which == MATRIX_Q) {
            if (in_range) {
                store_float4(args.q + ((size_t)token * HEADS + head) * HEAD_DIM + dim, values);
            }
        } else {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] = clamp_to_f16(values[i]);
            }
            const int index = (qkv_head - HEADS) * HEAD_DIM + dim;
            store_kv<KV_Q8, ENTRY_VALUES>(entry, index, values, in_range);
        }
    }
}
