// Flash attention in the latent space, on tensor cores, for kernels that each find their own keys.
//
// Sixteen queries and their results are too long for one warp's registers, so COLUMN_WARPS warps
// divide their columns, in strips of 16, and add up their scores through shared memory. Each result
// is a weighted mean of latents, so FP16 can hold it.
//
// The keys come in steps of STEP_KEYS, from an object with these methods:
//   copy_step(stage, step)  starts to copy them, with `copy_entry`. Steps are copied in order.
//   sees_all(step)          tells whether every query sees all of them.
//   seen(h, step)           has a bit for each, which is set if the lane's query h sees it.
//
// Parameters: KV_LORA_RANK, HEAD_DIM, KV_Q8, STEP_KEYS, COLUMN_WARPS, STAGES.
#pragma once
#include "mla/mla.cuh"

constexpr int KEY_STRIPS = HEAD_DIM / 16;
constexpr int WARP_KEY_STRIPS = ceil_div(KEY_STRIPS, COLUMN_WARPS);
constexpr int WARP_VALUE_STRIPS = KV_LORA_RANK / 16 / COLUMN_WARPS;
constexpr int SCORE_TILES = STEP_KEYS / 8;  // An `mma` gives a tile of 16 rows and 8 columns.
constexpr int OUT_TILES = 2 * WARP_VALUE_STRIPS;
static_assert(KV_LORA_RANK % (16 * COLUMN_WARPS) == 0);
static_assert(THREADS % STEP_KEYS == 0);

using Stage = uint4[STEP_KEYS][HEAD_DIM / 8 + 1];  // FP16 [key][dim], padded for ldmatrix

struct Shared {
    Stage stages[STAGES];
    float4 scores[WARPS][SCORE_TILES][WARP_SIZE];  // each warp's, over its own columns
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

constexpr int KEY_THREADS = THREADS / STEP_KEYS;  // So many neighbours copy one key.

// Starts the thread's part in the copy of its key, which is number threadIdx.x / KEY_THREADS.
__forceinline__ void copy_entry(Stage& stage, const u8* entry) {
    constexpr int KEY_CHUNKS = HEAD_DIM / (KV_Q8 ? 16 : 8);  // of 16 bytes, in the cache
    const int key_in_step = threadIdx.x / KEY_THREADS;
    if constexpr (KV_Q8) {
        // Everything is read first, so that the loads overlap. Spare lanes repeat the last chunk.
        constexpr int ROUNDS = ceil_div(KEY_CHUNKS, KEY_THREADS);
        uint4 bytes[ROUNDS];
        u32 scales[ROUNDS];
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int chunk =
                min(round * KEY_THREADS + (int)threadIdx.x % KEY_THREADS, KEY_CHUNKS - 1);
            bytes[round] = ((const uint4*)entry)[chunk];
            scales[round] = ((const u16*)(entry + HEAD_DIM))[chunk / 2];
        }
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int chunk = round * KEY_THREADS + threadIdx.x % KEY_THREADS;
            if (chunk >= KEY_CHUNKS) {
                continue;
            }
            const u32 scale = scales[round] * 0x10001u;
            stage[key_in_step][2 * chunk] = dequantize_q8(bytes[round].x, bytes[round].y, scale);
            stage[key_in_step][2 * chunk + 1] =
                dequantize_q8(bytes[round].z, bytes[round].w, scale);
        }
    } else {
        #pragma unroll
        for (int first = 0; first < KEY_CHUNKS; first += KEY_THREADS) {
            const int chunk = first + threadIdx.x % KEY_THREADS;
            if (chunk < KEY_CHUNKS) {
                cp_async(&stage[key_in_step][chunk], entry + 16 * chunk);
            }
        }
    }
}

// A block's queries. A lane has two: numbers `quad` (h = 0) and `quad + 8` (h = 1) of its warp's
// 16. Spare ones repeat the last.
struct Queries {
    int first_row;
    int first_head;
    int heads;
    int count;

    __forceinline__ int index(int h) const {
        return threadIdx.x / WARP_SIZE / COLUMN_WARPS * 16 + threadIdx.x % WARP_SIZE / 4 + 8 * h;
    }

    __forceinline__ bool has_any_in_warp() const {
        return threadIdx.x / WARP_SIZE / COLUMN_WARPS * 16 < count;
    }

    __forceinline__ int row(int h) const {
        return first_row + min(index(h), count - 1) / heads;
    }

    __forceinline__ int head(int h) const {
        return first_head + min(index(h), count - 1) % heads;
    }
};

// Returns whether one of a warp's strips is within a key. The last warp may have fewer than others.
__forceinline__ bool has_key_strip(int column_warp, int strip) {
    return KEY_STRIPS % COLUMN_WARPS == 0 || column_warp * WARP_KEY_STRIPS + strip < KEY_STRIPS;
}

// Adds q k^T, over the warp's columns alone, to `scores`.
__forceinline__ void add_scores(float (&scores)[SCORE_TILES][4], const u32 (&q)[WARP_KEY_STRIPS][4],
                                const Stage& stage, int column_warp, int lane) {
    #pragma unroll
    for (int k = 0; k < WARP_KEY_STRIPS; k++) {
        #pragma unroll
        for (int n = 0; n < STEP_KEYS / 16; n++) {
            if (!has_key_strip(column_warp, k)) {
                continue;
            }
            const int key = 16 * n + lane / 16 * 8 + lane % 8;
            const int chunk = 2 * (column_warp * WARP_KEY_STRIPS + k) + lane / 8 % 2;
            u32 keys[4];
            ldmatrix<false>(keys, &stage[key][chunk]);
            mma(scores[2 * n], q[k][0], q[k][1], q[k][2], q[k][3], keys[0], keys[1]);
            mma(scores[2 * n + 1], q[k][0], q[k][1], q[k][2], q[k][3], keys[2], keys[3]);
        }
    }
}

// Adds the product of the probabilities and the warp's columns of the latents to the accumulators.
__forceinline__ void add_values(float (&accumulators)[OUT_TILES][4],
                                const u32 (&probs)[SCORE_TILES][2], const Stage& stage,
                                int column_warp, int lane) {
    #pragma unroll
    for (int k = 0; k < STEP_KEYS / 16; k++) {
        #pragma unroll
        for (int n = 0; n < WARP_VALUE_STRIPS; n++) {
            const int key = 16 * k + lane % 16;
            const int chunk = 2 * (column_warp * WARP_VALUE_STRIPS + n) + lane / 16;
            u32 values[4];
            ldmatrix<true>(values, &stage[key][chunk]);
            const u32* left = probs[2 * k];
            const u32* right = probs[2 * k + 1];
            mma(accumulators[2 * n], left[0], left[1], right[0], right[1], values[0], values[1]);
            mma(accumulators[2 * n + 1], left[0], left[1], right[0], right[1], values[2],
                values[3]);
        }
    }
}

// Loads a lane's part of its queries, as the left operands of `mma`. `pair_at(h, i)` returns the
// FP16 values 2i and 2i + 1 of query h.
template <class PairAt>
__forceinline__ void load_queries(u32 (&q)[WARP_KEY_STRIPS][4], bool has_work, PairAt pair_at) {
    const int column_warp = threadIdx.x / WARP_SIZE % COLUMN_WARPS;
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        #pragma unroll
        for (int k = 0; k < WARP_KEY_STRIPS; k++) {
            #pragma unroll
            for (int i = 0; i < 2; i++) {
                const bool present = has_work && has_key_strip(column_warp, k);
                const int pair = 8 * (column_warp * WARP_KEY_STRIPS + k) + 4 * i + threadIdx.x % 4;
                q[k][2 * i + h] = present ? pair_at(h, pair) : 0;
            }
        }
    }
}

// Starts the copies that `attend` expects to be under way.
template <class Keys>
__forceinline__ void start_copies(Shared& shared, const Keys& keys, int begin, int end) {
    #pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) {
            keys.copy_step(shared.stages[i], begin + i);
        }
        cp_async_commit();
    }
}

// Attends to the steps from `begin` to `end`. A quad's lanes start with shares of each `row_sum`,
// and end with the whole. A warp without work still helps to copy, and meets the barriers.
template <class Keys>
__forceinline__ void attend(Shared& shared, const Keys& keys, int begin, int end, bool has_work,
                            const u32 (&q)[WARP_KEY_STRIPS][4], float (&accumulators)[OUT_TILES][4],
                            float (&row_max)[2], float (&row_sum)[2]) {
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int column_warp = warp % COLUMN_WARPS;
    #pragma unroll 1
    for (int step = begin; step < end; step++) {
        cp_async_wait<STAGES - 2>();
        // After this barrier the step has arrived, and everyone has left the shared scores and the
        // stage to be refilled.
        __syncthreads();
        if (step + STAGES - 1 < end) {
            Stage& refilled = shared.stages[(step - begin + STAGES - 1) % STAGES];
            keys.copy_step(refilled, step + STAGES - 1);
        }
        cp_async_commit();
        const Stage& stage = shared.stages[(step - begin) % STAGES];

        // Each warp scores its own columns, and then adds the scores of its queries' other warps.
        float scores[SCORE_TILES][4] = {};
        if (has_work) {
            add_scores(scores, q, stage, column_warp, lane);
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                store_float4(&shared.scores[warp][n][lane].x, scores[n]);
            }
        }
        __syncthreads();
        if (!has_work) {
            continue;
        }
        #pragma unroll
        for (int other = 1; other < COLUMN_WARPS; other++) {
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                float addends[4];
                load_float4(addends, &shared.scores[warp ^ other][n][lane].x);
                #pragma unroll
                for (int c = 0; c < 4; c++) {
                    scores[n][c] += addends[c];
                }
            }
        }

        if (!keys.sees_all(step)) {
            #pragma unroll
            for (int h = 0; h < 2; h++) {
                const u32 seen = keys.seen(h, step) >> (2 * (lane % 4));
                #pragma unroll
                for (int n = 0; n < SCORE_TILES; n++) {
                    #pragma unroll
                    for (int i = 0; i < 2; i++) {
                        if (((seen >> (8 * n + i)) & 1) == 0) {
                            scores[n][2 * h + i] = minus_infinity();
                        }
                    }
                }
            }
        }

        // This is the online softmax. The probabilities are unnormalised, in FP16.
        u32 probs[SCORE_TILES][2];
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            float new_max = row_max[h];
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                new_max = fmaxf(new_max, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
            }
            new_max = warp_max<4>(new_max);
            const float rescale = fast_exp2(row_max[h] - new_max);
            row_max[h] = new_max;
            row_sum[h] *= rescale;
            #pragma unroll
            for (int n = 0; n < OUT_TILES; n++) {
                accumulators[n][2 * h] *= rescale;
                accumulators[n][2 * h + 1] *= rescale;
            }
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                const float low = fast_exp2(scores[n][2 * h] - new_max);
                const float high = fast_exp2(scores[n][2 * h + 1] - new_max);
                row_sum[h] += low + high;
                probs[n][h] = pack_f16x2(low, high);
            }
        }
        add_values(accumulators, probs, stage, column_warp, lane);
    }

    #pragma unroll
    for (int h = 0; h < 2; h++) {
        row_sum[h] = warp_sum<4>(row_sum[h]);
    }
}

// Calls `store(i, low, high)` with values 2i and 2i + 1 of the result of the lane's query h.
template <class Store>
__forceinline__ void for_each_result(const float (&accumulators)[OUT_TILES][4], int h,
                                     float row_sum, Store store) {
    const int column_warp = threadIdx.x / WARP_SIZE % COLUMN_WARPS;
    const int first_pair = 8 * column_warp * WARP_VALUE_STRIPS + threadIdx.x % 4;
    const float inv_sum = 1.f / row_sum;
    #pragma unroll
    for (int n = 0; n < OUT_TILES; n++) {
        const float low = clamp_to_f16(accumulators[n][2 * h] * inv_sum);
        const float high = clamp_to_f16(accumulators[n][2 * h + 1] * inv_sum);
        store(first_pair + 4 * n, low, high);
    }
}

// Tells whether this thread is the one that writes its queries' softmax statistics.
__forceinline__ bool writes_stats() {
    return threadIdx.x / WARP_SIZE % COLUMN_WARPS == 0 && threadIdx.x % 4 == 0;
}
