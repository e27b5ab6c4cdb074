// Flash attention on tensor cores, over a paged KV cache, with grouped heads (GQA) and tree masks.
//
// work.cuh says what a block takes. Its split of the keys is z. A warp takes 16 queries, and with
// many queries the warps divide those. With few (KEY_WARPS > 1), they divide each step's keys.
// DIM_WARPS neighbouring warps may share their queries and keys, and divide the values of a head:
// each adds a part of every score, and keeps a part of the output.
//
// The last block of a split task to finish merges the splits, always in the same order, unless
// attention_merge.cu does (MERGES_APART). A query is written only after every block that needs it
// has read it, so `out` may be `q`.
//
// Scores carry a factor of log2(e), so that the softmax can use exp2.
//
// Parameters: those of work.cuh; ENTRY_BYTES, KV_Q8, KEY_WARPS, DIM_WARPS, STAGES, MERGES_APART;
// GATED, SINKS, TEMPERATURE.
#include "attention/tree_mask.cuh"
#include "attention/work.cuh"

struct Args {
    Work work;
    const float* q;      // [row][HEADS][HEAD_DIM]
    const u8* kv_cache;  // as kv.cuh lays it out
    long long page_bytes;
    const int* page_table;  // [sequence][table_pitch]
    const u32* tree_mask;   // [row][mask_words]: which keys after its visible ones the row sees
    const int* positions;   // [row]
    const int* picks;       // [row][max_picks]: the row's keys and then -1s, only if GATHERED
    const float* sinks;     // [HEADS]: one more score, which has no value; only if SINKS
    int* arrivals;          // [task], zero between launches
    int table_pitch;
    float scale;              // of the scores
    float temperature_scale;  // only if TEMPERATURE
    int temperature_period;
};

constexpr int WARP_KEYS = STEP_KEYS / KEY_WARPS;
constexpr int WARP_DIM = HEAD_DIM / DIM_WARPS;
constexpr int SCORE_TILES = WARP_KEYS / 8;  // An `mma` gives a tile of 16 rows and 8 columns.
constexpr int OUT_TILES = WARP_DIM / 8;
constexpr int ENTRY_VALUES = 2 * KV_HEADS * HEAD_DIM;
// A merging thread takes this many groups of four values, where wide heads leave few threads to
// hide the loads.
constexpr int MERGE_GROUPS = HEAD_DIM > 128 && DIM_WARPS == 1 ? 4 : 1;

enum { KEYS, VALUES };

struct Stage {
    uint4 kv[2][STEP_KEYS]
            [HEAD_DIM / 8 + 1];  // FP16 [KEYS or VALUES][key][dim], padded for ldmatrix
};

// A lane's share of the online softmax of two queries: numbers `quad` (h = 0) and `quad + 8`
// (h = 1) of its warp's 16.
struct Softmax {
    float accumulators[OUT_TILES][4];  // as `mma` lays them out
    float row_max[2];
    float row_sum[2];

    // Raises query h's maximum to at least `score`, and rescales its sums to match.
    __forceinline__ void raise_max(int h, float score) {
        const float new_max = fmaxf(row_max[h], score);
        const float rescale = fast_exp2(row_max[h] - new_max);
        row_max[h] = new_max;
        row_sum[h] *= rescale;
        #pragma unroll
        for (int n = 0; n < OUT_TILES; n++) {
            accumulators[n][2 * h] *= rescale;
            accumulators[n][2 * h + 1] *= rescale;
        }
    }
};

// A warp's `Softmax` in shared memory, by lane.
struct SharedSoftmax {
    float4 accumulators[OUT_TILES][WARP_SIZE];
    float4 stats[WARP_SIZE];  // both row_max, then both row_sum
};

// A warp's part of a step's scores in shared memory, by lane. These follow the stages.
struct SharedScores {
    float4 tiles[SCORE_TILES][WARP_SIZE];
};

constexpr int EXCHANGE_BYTES = DIM_WARPS > 1 ? WARPS * sizeof(SharedScores) : 0;
static_assert(WARPS == BLOCK_QUERIES / 16 * KEY_WARPS * DIM_WARPS);
static_assert(STAGES * sizeof(Stage) + EXCHANGE_BYTES <= SHARED_BYTES);
static_assert((KEY_WARPS - 1) * DIM_WARPS * sizeof(SharedSoftmax) <= SHARED_BYTES);

// Returns the key at an index of the row's list, or -1 past the list's end.
__forceinline__ int picked_key(const Args& args, const Tile& tile, int index) {
    const int* picks = args.picks + (size_t)tile.first_row * args.work.max_picks;
    return index < tile.keys ? picks[index] : -1;
}

// Starts the block's copy of one step's keys and values. Those past the end repeat a key that
// has been written, and are masked later.
__forceinline__ void copy_step(const Args& args, const Task& task, Stage& stage, int step) {
    constexpr int CHUNK_VALUES = KV_Q8 ? 16 : 8;  // in 16 bytes of the cache
    constexpr int HEAD_CHUNKS = HEAD_DIM / CHUNK_VALUES;
    constexpr int STEP_CHUNKS = STEP_KEYS * HEAD_CHUNKS;
    constexpr int ROUNDS = ceil_div(STEP_CHUNKS, THREADS);
    const Tile& tile = task.tile;
    const int* pages = args.page_table + tile.sequence * args.table_pitch;

    // All KV slots are looked up first, so that the loads overlap.
    int kv_slots[ROUNDS];
    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int step_start = task.first_key + step * STEP_KEYS;
        const int key_in_step = (int)(round * THREADS + threadIdx.x) / HEAD_CHUNKS;
        const int index = min(step_start + key_in_step, tile.keys - 1);
        const u32 key = GATHERED ? max(picked_key(args, tile, index), 0) : index;
        kv_slots[round] = pages[key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
    }

    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        #pragma unroll
        for (int side = KEYS; side <= VALUES; side++) {
            const int key_in_step = (round * THREADS + threadIdx.x) / HEAD_CHUNKS;
            const int chunk = (round * THREADS + threadIdx.x) % HEAD_CHUNKS;
            if (STEP_CHUNKS % THREADS != 0 && key_in_step >= STEP_KEYS) {
                continue;
            }
            const u8* entry =
                args.kv_cache + entry_offset(kv_slots[round], args.page_bytes, ENTRY_BYTES);
            const int index = (side * KV_HEADS + task.kv_head) * HEAD_DIM + chunk * CHUNK_VALUES;
            if constexpr (KV_Q8) {
                const uint4 bytes = *(const uint4*)(entry + index);
                const u16* scales = (const u16*)(entry + ENTRY_VALUES);
                const u32 scale = scales[index / Q8_BLOCK] * 0x10001u;
                stage.kv[side][key_in_step][2 * chunk] = dequantize_q8(bytes.x, bytes.y, scale);
                stage.kv[side][key_in_step][2 * chunk + 1] = dequantize_q8(bytes.z, bytes.w, scale);
            } else {
                cp_async(&stage.kv[side][key_in_step][chunk], entry + 2 * index);
            }
        }
    }
}

// Waits until a step's keys and values have arrived, and returns them. It starts the copy of a
// later step, into the stage that the last step has left.
__forceinline__ const Stage& await_step(const Args& args, const Task& task, int step, int begin,
                                        int end) {
    Stage* stages = (Stage*)dynamic_shared();
    if constexpr (STAGES == 1) {  // The card has no room to copy ahead.
        __syncthreads();
        copy_step(args, task, stages[0], step);
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
    } else {
        cp_async_wait<const_max(STAGES - 2, 0)>();
        // After this barrier the step has arrived, and everyone has left the stage to be refilled.
        __syncthreads();
        if (step + STAGES - 1 < end) {
            Stage& refilled = stages[(step - begin + STAGES - 1) % STAGES];
            copy_step(args, task, refilled, step + STAGES - 1);
        }
        cp_async_commit();
    }
    return stages[(step - begin) % STAGES];
}

// Returns whether a row sees a key: as one of its `visible` leading keys, or by its tree mask.
__forceinline__ bool sees(const Args& args, int row, int visible, int key) {
    const int bit = key - visible;
    if (bit < 0) {
        return true;
    }
    if (bit >= 32 * args.work.mask_words) {
        return false;
    }
    const u32 word = args.tree_mask[row * args.work.mask_words + bit / 32];
    return (word >> (bit % 32)) & 1;
}

// Returns the first key of a row's sliding window. In a tree, the window counts the row's ancestors
// rather than KV slots.
__forceinline__ int window_start(const Args& args, int row, int visible) {
    const u32* mask = args.tree_mask + row * args.work.mask_words;
    int hidden = visible - WINDOW;  // how many of the keys that it sees lie before the window
    for (int word = 0; word < args.work.mask_words; word++) {
        hidden += __popc(mask[word]);
    }
    if (hidden <= visible) {
        return hidden;
    }

    // The window starts within the tree, so skip that many ancestors.
    return visible + node_at_depth(mask, hidden - visible);
}

// Adds q k^T, for the warp's queries, its keys of a step and its part of a head, to `scores`.
__forceinline__ void add_scores(float (&scores)[SCORE_TILES][4], const u32 (&q)[WARP_DIM / 16][4],
                                const Stage& stage, int warp_key, int warp_dim, int lane) {
    #pragma unroll
    for (int k = 0; k < WARP_DIM / 16; k++) {
        #pragma unroll
        for (int n = 0; n < WARP_KEYS / 16; n++) {
            const int key = warp_key + 16 * n + lane / 16 * 8 + lane % 8;
            const int chunk = warp_dim / 8 + 2 * k + lane / 8 % 2;
            u32 keys[4];
            ldmatrix<false>(keys, &stage.kv[KEYS][key][chunk]);
            mma(scores[2 * n], q[k][0], q[k][1], q[k][2], q[k][3], keys[0], keys[1]);
            mma(scores[2 * n + 1], q[k][0], q[k][1], q[k][2], q[k][3], keys[2], keys[3]);
        }
    }
}

// Replaces each warp's part of the scores by the sum over the warps that share a head. They all add
// in the same order, and so agree on the softmax. A barrier must come between two calls.
__forceinline__ void sum_scores(float (&scores)[SCORE_TILES][4], int warp, int lane) {
    SharedScores* parts = (SharedScores*)((Stage*)dynamic_shared() + STAGES);
    #pragma unroll
    for (int n = 0; n < SCORE_TILES; n++) {
        store_float4(&parts[warp].tiles[n][lane].x, scores[n]);
    }
    __syncthreads();

    const SharedScores* own_parts = parts + warp / DIM_WARPS * DIM_WARPS;
    #pragma unroll
    for (int n = 0; n < SCORE_TILES; n++) {
        load_float4(scores[n], &own_parts[0].tiles[n][lane].x);
        #pragma unroll
        for (int part = 1; part < DIM_WARPS; part++) {
            float addends[4];
            load_float4(addends, &own_parts[part].tiles[n][lane].x);
            #pragma unroll
            for (int c = 0; c < 4; c++) {
                scores[n][c] += addends[c];
            }
        }
    }
}

// Takes a step's scores into the softmax, and writes their unnormalised probabilities as FP16.
__forceinline__ void update_softmax(Softmax& softmax, u32 (&probs)[SCORE_TILES][2],
                                    const float (&scores)[SCORE_TILES][4]) {
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        float step_max = EMPTY_ROW_MAX;
        #pragma unroll
        for (int n = 0; n < SCORE_TILES; n++) {
            step_max = fmaxf(step_max, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
        }
        softmax.raise_max(h, warp_max<4>(step_max));
        #pragma unroll
        for (int n = 0; n < SCORE_TILES; n++) {
            const float low = fast_exp2(scores[n][2 * h] - softmax.row_max[h]);
            const float high = fast_exp2(scores[n][2 * h + 1] - softmax.row_max[h]);
            softmax.row_sum[h] += low + high;
            probs[n][h] = pack_f16x2(low, high);
        }
    }
}

// Adds the product of the probabilities and the warp's values of a step to the accumulators.
__forceinline__ void add_values(float (&accumulators)[OUT_TILES][4],
                                const u32 (&probs)[SCORE_TILES][2], const Stage& stage,
                                int warp_key, int warp_dim, int lane) {
    #pragma unroll
    for (int k = 0; k < WARP_KEYS / 16; k++) {
        #pragma unroll
        for (int n = 0; n < WARP_DIM / 16; n++) {
            const int key = warp_key + 16 * k + lane % 16;
            const int chunk = warp_dim / 8 + 2 * n + lane / 16;
            u32 values[4];
            ldmatrix<true>(values, &stage.kv[VALUES][key][chunk]);
            const u32* left = probs[2 * k];
            const u32* right = probs[2 * k + 1];
            mma(accumulators[2 * n], left[0], left[1], right[0], right[1], values[0], values[1]);
            mma(accumulators[2 * n + 1], left[0], left[1], right[0], right[1], values[2],
                values[3]);
        }
    }
}

// Merges the softmax of every key warp into the first one's, for each part of a head. It overwrites
// the stages.
__forceinline__ void merge_warps(Softmax& softmax) {
    SharedSoftmax* others = (SharedSoftmax*)dynamic_shared();
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    __syncthreads();
    if (warp >= DIM_WARPS) {
        #pragma unroll
        for (int n = 0; n < OUT_TILES; n++) {
            store_float4(&others[warp - DIM_WARPS].accumulators[n][lane].x,
                         softmax.accumulators[n]);
        }
        others[warp - DIM_WARPS].stats[lane] = make_float4(softmax.row_max[0], softmax.row_max[1],
                                                           softmax.row_sum[0], softmax.row_sum[1]);
    }
    __syncthreads();
    if (warp >= DIM_WARPS) {
        return;
    }

    for (int other = warp; other < (KEY_WARPS - 1) * DIM_WARPS; other += DIM_WARPS) {
        float stats[4];
        load_float4(stats, &others[other].stats[lane].x);
        float rescale[2];
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            softmax.raise_max(h, stats[h]);
            rescale[h] = fast_exp2(stats[h] - softmax.row_max[h]);
            softmax.row_sum[h] += rescale[h] * stats[2 + h];
        }
        #pragma unroll
        for (int n = 0; n < OUT_TILES; n++) {
            float addends[4];
            load_float4(addends, &others[other].accumulators[n][lane].x);
            #pragma unroll
            for (int c = 0; c < 4; c++) {
                softmax.accumulators[n][c] += rescale[c / 2] * addends[c];
            }
        }
    }
}

// Merges a task's partial results, in order of split, and writes its output. Other blocks wrote
// them, so the loads bypass L1.
__forceinline__ void merge_splits(const Work& work, const Task& task) {
    constexpr int QUERY_THREADS = HEAD_DIM / 4 / MERGE_GROUPS;
    constexpr int STRIDE = 4 * QUERY_THREADS;  // from one of a thread's groups to its next
    for (int index = threadIdx.x; index < task.queries * QUERY_THREADS; index += THREADS) {
        const int query = index / QUERY_THREADS;
        const int dim = index % QUERY_THREADS * 4;
        float row_max = EMPTY_ROW_MAX;
        float row_sum = 0.f;
        float out[MERGE_GROUPS][4] = {};
        float gates[MERGE_GROUPS][4];
        if (GATED) {
            #pragma unroll
            for (int j = 0; j < MERGE_GROUPS; j++) {
                load_float4(gates[j], work.gates + task.offset_of(query) + dim + j * STRIDE);
            }
        }

        #pragma unroll 8
        for (int split = 0; split < task.splits; split++) {
            const float* partial = partial_of(work, split, query);
            float4 addends[MERGE_GROUPS];
            #pragma unroll
            for (int j = 0; j < MERGE_GROUPS; j++) {
                addends[j] = __ldcg((const float4*)(partial + dim + j * STRIDE));
            }
            const float2 stats = __ldcg((const float2*)(partial + HEAD_DIM));
            const float split_max = stats.x;
            const float split_sum = stats.y;
            const float new_max = fmaxf(row_max, split_max);
            const float old_scale = fast_exp2(row_max - new_max);
            const float split_scale = fast_exp2(split_max - new_max);
            row_max = new_max;
            row_sum = row_sum * old_scale + split_sum * split_scale;
            #pragma unroll
            for (int j = 0; j < MERGE_GROUPS; j++) {
                out[j][0] = out[j][0] * old_scale + addends[j].x * split_scale;
                out[j][1] = out[j][1] * old_scale + addends[j].y * split_scale;
                out[j][2] = out[j][2] * old_scale + addends[j].z * split_scale;
                out[j][3] = out[j][3] * old_scale + addends[j].w * split_scale;
            }
        }

        #pragma unroll
        for (int j = 0; j < MERGE_GROUPS; j++) {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                out[j][i] = out[j][i] / row_sum * (GATED ? gates[j][i] : 1.f);
            }
            store_float4(work.out + task.offset_of(query) + dim + j * STRIDE, out[j]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention(const __grid_constant__ Args args) {
    Stage* stages = (Stage*)dynamic_shared();
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int quad_lane = lane % 4;
    const int lane_query = warp / (DIM_WARPS * KEY_WARPS) * 16 + lane / 4;  // the first of its two
    const int warp_key = warp / DIM_WARPS % KEY_WARPS * WARP_KEYS;  // the warp's first in each step
    const int warp_dim = warp % DIM_WARPS * WARP_DIM;  // the warp's first value of a head

    const Work& work = args.work;
    const Task task(work);
    const int splits = task.splits;
    const int begin = blockIdx.z * task.split_steps;
    const int end = min(begin + task.split_steps, task.steps);
    // The first block of a tile never leaves here, so it waits for the previous kernel for all.
    if (begin >= end || task.queries <= 0) {
        return;
    }

    // These describe the lane's two queries. Spare queries repeat the last, and are not written.
    int query[2];
    int row[2];
    int visible[2];
    int window_begin[2];
    float sink[2];
    float scale[2];
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        query[h] = min(lane_query + 8 * h, task.queries - 1);
        row[h] = task.row_of(query[h]);
        visible[h] = work.visible[row[h]];
        if (WINDOW) {
            window_begin[h] = window_start(args, row[h], visible[h]);
        }
        if (SINKS) {
            sink[h] = LOG2_E * args.sinks[task.head_of(query[h])];
        }
        scale[h] = args.scale;
        if (TEMPERATURE) {
            const int periods = args.positions[row[h]] / args.temperature_period;
            scale[h] *= 1.f + args.temperature_scale * logf(1.f + periods);
        }
    }

    await_previous_kernel();
    allow_next_kernel();
    #pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) {
            copy_step(args, task, stages[i], begin + i);
        }
        cp_async_commit();
    }

    u32 q[WARP_DIM / 16][4];  // scaled, as the left operands of `mma`
    #pragma unroll
    for (int k = 0; k < WARP_DIM / 16; k++) {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const float* source = args.q + task.offset_of(query[i % 2]) + warp_dim;
            const float2 pair = *(const float2*)(source + 16 * k + i / 2 * 8 + 2 * quad_lane);
            const float factor = scale[i % 2];
            q[k][i] = pack_f16x2(clamp_to_f16(pair.x * factor), clamp_to_f16(pair.y * factor));
        }
    }

    Softmax softmax = {{}, {EMPTY_ROW_MAX, EMPTY_ROW_MAX}, {}};
    #pragma unroll 1
    for (int step = begin; step < end; step++) {
        const Stage& stage = await_step(args, task, step, begin, end);

        // scores[n][c] belongs to the lane's query c / 2, and to this key, or index among the
        // picks.
        const auto key_of = [&](int n, int c) {
            return task.first_key + step * STEP_KEYS + warp_key + 8 * n + 2 * quad_lane + c % 2;
        };
        float scores[SCORE_TILES][4] = {};
        int picks[SCORE_TILES][2];
        if (GATHERED) {  // These loads overlap with the products.
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                picks[n][0] = picked_key(args, task.tile, key_of(n, 0));
                picks[n][1] = picked_key(args, task.tile, key_of(n, 1));
            }
        }
        add_scores(scores, q, stage, warp_key, warp_dim, lane);
        if (DIM_WARPS > 1) {
            sum_scores(scores, warp, lane);
        }

        if (task.first_key + (step + 1) * STEP_KEYS > task.tile.unmasked_keys) {
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                #pragma unroll
                for (int c = 0; c < 4; c++) {
                    const bool is_seen = GATHERED
                                             ? picks[n][c % 2] >= 0
                                             : sees(args, row[c / 2], visible[c / 2], key_of(n, c));
                    if (!is_seen) {
                        scores[n][c] = minus_infinity();
                    }
                }
            }
        }
        if (WINDOW) {
            #pragma unroll
            for (int n = 0; n < SCORE_TILES; n++) {
                #pragma unroll
                for (int c = 0; c < 4; c++) {
                    if (key_of(n, c) < window_begin[c / 2]) {
                        scores[n][c] = minus_infinity();
                    }
                }
            }
        }

        u32 probs[SCORE_TILES][2];
        update_softmax(softmax, probs, scores);
        add_values(softmax.accumulators, probs, stage, warp_key, warp_dim, lane);
    }

    #pragma unroll
    for (int h = 0; h < 2; h++) {
        softmax.row_sum[h] = warp_sum<4>(softmax.row_sum[h]);
    }
    if (KEY_WARPS > 1) {
        merge_warps(softmax);
    }
    // The sink comes last, because under a high one the probabilities would vanish in FP16.
    if (SINKS && blockIdx.z == 0) {
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            softmax.raise_max(h, sink[h]);
            softmax.row_sum[h] += fast_exp2(sink[h] - softmax.row_max[h]);
        }
    }

    // A lone split writes the output. Otherwise each split writes a partial result.
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        if (warp_key > 0 || query[h] != lane_query + 8 * h) {
            continue;
        }
        float* out;
        if (splits > 1) {
            out = partial_of(work, blockIdx.z, query[h]);
        } else {
            out = work.out + task.offset_of(query[h]);
        }
        const float inv_sum = splits > 1 ? 1.f : 1.f / softmax.row_sum[h];
        // The gates have a loop apart from the stores, so that their loads overlap.
        if (GATED && splits == 1) {
            #pragma unroll
            for (int n = 0; n < OUT_TILES; n++) {
                const float* gates = work.gates + task.offset_of(query[h]) + warp_dim;
                const float2 gate = *(const float2*)(gates + 8 * n + 2 * quad_lane);
                softmax.accumulators[n][2 * h] *= gate.x;
                softmax.accumulators[n][2 * h + 1] *= gate.y;
            }
        }
        #pragma unroll
        for (int n = 0; n < OUT_TILES; n++) {
            const float low = softmax.accumulators[n][2 * h] * inv_sum;
            const float high = softmax.accumulators[n][2 * h + 1] * inv_sum;
            *(float2*)(out + warp_dim + 8 * n + 2 * quad_lane) = make_float2(low, high);
        }
        if (splits > 1 && quad_lane == 0 && warp_dim == 0) {
            *(float2*)(out + HEAD_DIM) = make_float2(softmax.row_max[h], softmax.row_sum[h]);
        }
    }
    if (splits == 1 || MERGES_APART) {
        return;
    }

    // The fences order every split's partial results before the last one's reads.
    __threadfence();
    __syncthreads();
    const bool arrived_last =
        threadIdx.x == 0 && atomicAdd(args.arrivals + task_index(work), 1) == splits - 1;
    if (__syncthreads_count(arrived_last) == 0) {
        return;
    }
    __threadfence();
    if (threadIdx.x == 0) {
        args.arrivals[task_index(work)] = 0;
    }
    merge_splits(work, task);
}
