// Flash attention on tensor cores, over pages, with grouped heads and tree masks.
//
// A block takes one KV head (x), one tile of a sequence's rows (y) and one split of its keys (z). The
// tile's rows times the heads of the group are its queries, 16 to a warp. With many queries the warps
// divide those; with few (KEY_WARPS > 1) they divide each step's STEP_KEYS keys. The last block of a split
// tile to finish merges the splits, always in the same order. A query is written only after
// every block that needs it has read it, so `out` may be `q`.
//
// Parameters: HEADS, KV_HEADS, HEAD_DIM, ENTRY_BYTES, KV_Q8, STEP_KEYS, KEY_WARPS, STAGES; GATED, SINKS, WINDOW (or 0).
#include "attention/kv.cuh"
#include "attention/tile.cuh"

// Steps count from here: no row's window reaches further back.
__forceinline__ int first_key(const Tile& tile) { return WINDOW ? max(tile.unmasked_keys - WINDOW, 0) : 0; }

struct Args {
    const float* q;         // [row][HEADS][HEAD_DIM]
    const u8* kv_cache;     // [KV slot][ENTRY_BYTES]
    const Tile* tiles;
    const int* page_table;  // [sequence][table_pitch]
    const int* visible;     // [row]: how many leading keys the row sees
    const u32* tree_mask;   // [row][mask_words]: which of the keys after those it sees
    float* out;             // [row][HEADS][HEAD_DIM]
    float* partials;        // [tile][KV head][split][query][PARTIAL]
    int* arrivals;          // [tile][KV head], zero between launches
    int table_pitch;
    int mask_words;
    const float* gates;     // a factor for each value of `out`, only if GATED
    const float* sinks;     // [HEADS]: one more score, which has no value; only if SINKS
};

constexpr int GROUP = HEADS / KV_HEADS, QUERIES = THREADS / 32 / KEY_WARPS * 16, WARP_KEYS = STEP_KEYS / KEY_WARPS;
constexpr int ROW_CHUNKS = HEAD_DIM / 8, PARTIAL = HEAD_DIM + 4;  // values, their peak score, their weight
constexpr int UNSPLIT_STEPS = 4;                                    // so few are quicker than a merge
constexpr int MERGE_SPAN = HEAD_DIM > 128 ? 4 : 1;                 // wide heads have few threads to hide a merge's loads
constexpr float NO_PEAK = -1e30f;

struct Stage {
    uint4 rows[2][STEP_KEYS][ROW_CHUNKS + 1];  // keys, then values; padded for ldmatrix
};

// What a lane holds of two queries, g and g + 8.
struct State {
    float out[HEAD_DIM / 8][4];
    float peak[2], weight[2];

    // Moves query h to a peak that is at least `score`.
    __forceinline__ void raise(int h, float score) {
        const float top = fmaxf(peak[h], score), shrink = fast_exp2(peak[h] - top);
        peak[h] = top, weight[h] *= shrink;
        UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) out[n][2 * h] *= shrink, out[n][2 * h + 1] *= shrink;
    }
};

struct Handover {
    float4 out[HEAD_DIM / 8][32], rest[32];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && (KEY_WARPS - 1) * sizeof(Handover) <= SHARED_BYTES);

__forceinline__ void stage_keys(const Args& a, const Tile& tile, Stage& to, int step) {
    const int* pages = a.page_table + tile.sequence * a.table_pitch;
    constexpr int PIECE = KV_Q8 ? 16 : 8, PIECES = HEAD_DIM / PIECE, ROUNDS = ceil_div(STEP_KEYS * PIECES, THREADS);
    int entries[ROUNDS];  // looked up first, so that the loads overlap
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const u32 key = min(first_key(tile) + step * STEP_KEYS + (int)(r * THREADS + threadIdx.x) / PIECES, tile.keys - 1);
        entries[r] = pages[key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
    }
    UNROLL for (int r = 0; r < ROUNDS; r++) UNROLL for (int side = 0; side < 2; side++) {
        const int local = (r * THREADS + threadIdx.x) / PIECES, piece = (r * THREADS + threadIdx.x) % PIECES;
        if (STEP_KEYS * PIECES % THREADS && local >= STEP_KEYS) continue;
        const u8* entry = a.kv_cache + (size_t)entries[r] * ENTRY_BYTES;
        const int at = (side * KV_HEADS + blockIdx.x) * HEAD_DIM + piece * PIECE;
        if constexpr (KV_Q8) {
            const uint4 bytes = *(const uint4*)(entry + at);
            const u32 scale = ((const u16*)(entry + 2 * KV_HEADS * HEAD_DIM))[at / 32] * 0x10001u;
            const auto two = [&](u32 word, u32 pick) {  // a byte under 0x64 is the half 1024 + byte
                return fma_f16x2(sub_f16x2(__byte_perm(word ^ 0x80808080u, 0x64646464u, pick), 0x64806480u), scale, 0);
            };
            const auto eight = [&](u32 x, u32 y) {
                return make_uint4(two(x, 0x4140), two(x, 0x4342), two(y, 0x4140), two(y, 0x4342));
            };
            to.rows[side][local][2 * piece] = eight(bytes.x, bytes.y);
            to.rows[side][local][2 * piece + 1] = eight(bytes.z, bytes.w);
        } else {
            cp_async(&to.rows[side][local][piece], entry + 2 * at);
        }
    }
}

__forceinline__ bool sees(const Args& a, int row, int visible, int key) {
    const int bit = key - visible;
    return bit < 0 || (bit < 32 * a.mask_words && a.tree_mask[row * a.mask_words + bit / 32] >> bit % 32 & 1);
}

// The first key of a row's window. In a tree the window counts ancestors, not places.
__forceinline__ int window_start(const Args& a, int row, int visible) {
    const u32* mask = a.tree_mask + row * a.mask_words;
    int hidden = visible - WINDOW;
    for (int word = 0; word < a.mask_words; word++) hidden += __popc(mask[word]);
    if (hidden <= visible) return hidden;
    int word = 0;
    for (hidden -= visible; __popc(mask[word]) <= hidden; word++) hidden -= __popc(mask[word]);
    u32 bits = mask[word];
    for (; hidden > 0; hidden--) bits &= bits - 1;
    return visible + 32 * word + __ffs(bits) - 1;
}

__forceinline__ size_t query_offset(const Tile& tile, int query) {
    return ((size_t)(tile.first_row + query / GROUP) * HEADS + blockIdx.x * GROUP + query % GROUP) * HEAD_DIM;
}

// The other key warps hand their state to the first.
__forceinline__ void merge_warps(State& s) {
    Handover* slots = (Handover*)dynamic_shared();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    __syncthreads();
    if (warp > 0) {
        UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) store_float4(&slots[warp - 1].out[n][lane].x, s.out[n]);
        slots[warp - 1].rest[lane] = make_float4(s.peak[0], s.peak[1], s.weight[0], s.weight[1]);
    }
    __syncthreads();
    if (warp > 0) return;
    for (int w = 0; w < KEY_WARPS - 1; w++) {
        float rest[4], share[2], out[4];
        load_float4(rest, &slots[w].rest[lane].x);
        UNROLL for (int h = 0; h < 2; h++) {
            s.raise(h, rest[h]);
            share[h] = fast_exp2(rest[h] - s.peak[h]), s.weight[h] += share[h] * rest[2 + h];
        }
        UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
            load_float4(out, &slots[w].out[n][lane].x);
            UNROLL for (int c = 0; c < 4; c++) s.out[n][c] += share[c / 2] * out[c];
        }
    }
}

__forceinline__ void merge_splits(const Args& a, const Tile& tile, const float* partials, int splits) {
    constexpr int LANES = HEAD_DIM / 4 / MERGE_SPAN, APART = 4 * LANES;  // a query's threads; a thread's runs of four
    for (int at = threadIdx.x; at < tile.rows * GROUP * LANES; at += THREADS) {
        const int query = at / LANES, column = at % LANES * 4;
        float peak = NO_PEAK, weight = 0.f, out[MERGE_SPAN][4] = {}, gates[MERGE_SPAN][4];
        if (GATED) {
            UNROLL for (int j = 0; j < MERGE_SPAN; j++)
                load_float4(gates[j], a.gates + query_offset(tile, query) + column + j * APART);
        }
        _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
            const float* p = partials + (split * QUERIES + query) * PARTIAL;
            float4 v[MERGE_SPAN];
            UNROLL for (int j = 0; j < MERGE_SPAN; j++) v[j] = __ldcg((const float4*)(p + column + j * APART));
            const float2 rest = __ldcg((const float2*)(p + HEAD_DIM));
            const float top = fmaxf(peak, rest.x), old = fast_exp2(peak - top), share = fast_exp2(rest.x - top);
            peak = top, weight = weight * old + rest.y * share;
            UNROLL for (int j = 0; j < MERGE_SPAN; j++) {
                out[j][0] = out[j][0] * old + v[j].x * share, out[j][1] = out[j][1] * old + v[j].y * share;
                out[j][2] = out[j][2] * old + v[j].z * share, out[j][3] = out[j][3] * old + v[j].w * share;
            }
        }
        UNROLL for (int j = 0; j < MERGE_SPAN; j++) {
            UNROLL for (int i = 0; i < 4; i++) out[j][i] = out[j][i] / weight * (GATED ? gates[j][i] : 1.f);
            store_float4(a.out + query_offset(tile, query) + column + j * APART, out[j]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention(const __grid_constant__ Args a) {
    Stage* stages = (Stage*)dynamic_shared();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, t = lane % 4;
    const int own_query = warp / KEY_WARPS * 16 + lane / 4, own_key = warp % KEY_WARPS * WARP_KEYS;
    const Tile tile = a.tiles[gridDim.y - 1 - blockIdx.y];  // late tiles see the most keys, so they go first
    const int steps = ceil_div(tile.keys - first_key(tile), STEP_KEYS);
    const int each = steps <= UNSPLIT_STEPS ? steps : ceil_div(steps, gridDim.z);
    const int begin = blockIdx.z * each, end = min(begin + each, steps), splits = ceil_div(steps, each);
    if (begin >= end) return;  // split 0 never leaves here, and waits for the previous kernel in the name of all

    int query[2], row[2], visible[2], start[2];  // spare queries repeat the last, and are not written
    float sink[2];
    UNROLL for (int h = 0; h < 2; h++) {
        query[h] = min(own_query + 8 * h, tile.rows * GROUP - 1);
        row[h] = tile.first_row + query[h] / GROUP, visible[h] = a.visible[row[h]];
        if (WINDOW) start[h] = window_start(a, row[h], visible[h]);
        if (SINKS) sink[h] = LOG2_E * a.sinks[blockIdx.x * GROUP + query[h] % GROUP];
    }
    await_previous_kernel();
    allow_next_kernel();
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) stage_keys(a, tile, stages[i], begin + i);
        cp_async_commit();
    }
    u32 q[HEAD_DIM / 16][4];
    const float scale = LOG2_E / sqrtf(HEAD_DIM);
    UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) UNROLL for (int i = 0; i < 4; i++) {
        const float2 v = *(const float2*)(a.q + query_offset(tile, query[i % 2]) + 16 * k + i / 2 * 8 + 2 * t);
        q[k][i] = pack_f16x2(clamp_to_f16(v.x * scale), clamp_to_f16(v.y * scale));
    }

    State s = {{}, {NO_PEAK, NO_PEAK}, {}};
    _Pragma("unroll 1") for (int step = begin; step < end; step++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();  // this step has arrived, and everyone has left the stage that is refilled next
        if (step + STAGES - 1 < end) stage_keys(a, tile, stages[(step - begin + STAGES - 1) % STAGES], step + STAGES - 1);
        cp_async_commit();
        const Stage& now = stages[(step - begin) % STAGES];

        float scores[WARP_KEYS / 8][4] = {};
        UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) UNROLL for (int n = 0; n < WARP_KEYS / 16; n++) {
            u32 m[4];
            ldmatrix<false>(m, &now.rows[0][own_key + 16 * n + lane / 16 * 8 + lane % 8][2 * k + lane / 8 % 2]);
            mma(scores[2 * n], q[k][0], q[k][1], q[k][2], q[k][3], m[0], m[1]);
            mma(scores[2 * n + 1], q[k][0], q[k][1], q[k][2], q[k][3], m[2], m[3]);
        }
        const auto key_of = [&](int n, int c) { return first_key(tile) + step * STEP_KEYS + own_key + 8 * n + 2 * t + c % 2; };
        if (first_key(tile) + (step + 1) * STEP_KEYS > tile.unmasked_keys) {
            UNROLL for (int n = 0; n < WARP_KEYS / 8; n++) UNROLL for (int c = 0; c < 4; c++)
                if (!sees(a, row[c / 2], visible[c / 2], key_of(n, c))) scores[n][c] = minus_infinity();
        }
        if (WINDOW) {
            UNROLL for (int n = 0; n < WARP_KEYS / 8; n++) UNROLL for (int c = 0; c < 4; c++)
                if (key_of(n, c) < start[c / 2]) scores[n][c] = minus_infinity();
        }

        u32 shares[WARP_KEYS / 8][2];
        UNROLL for (int h = 0; h < 2; h++) {
            float top = NO_PEAK;
            UNROLL for (int n = 0; n < WARP_KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
            s.raise(h, warp_max<4>(top));
            UNROLL for (int n = 0; n < WARP_KEYS / 8; n++) {
                const float x = fast_exp2(scores[n][2 * h] - s.peak[h]), y = fast_exp2(scores[n][2 * h + 1] - s.peak[h]);
                s.weight[h] += x + y, shares[n][h] = pack_f16x2(x, y);
            }
        }
        UNROLL for (int k = 0; k < WARP_KEYS / 16; k++) UNROLL for (int n = 0; n < HEAD_DIM / 16; n++) {
            u32 m[4];
            ldmatrix<true>(m, &now.rows[1][own_key + 16 * k + lane % 16][2 * n + lane / 16]);
            const u32 *near = shares[2 * k], *far = shares[2 * k + 1];
            mma(s.out[2 * n], near[0], near[1], far[0], far[1], m[0], m[1]);
            mma(s.out[2 * n + 1], near[0], near[1], far[0], far[1], m[2], m[3]);
        }
    }
    UNROLL for (int h = 0; h < 2; h++) s.weight[h] = warp_sum<4>(s.weight[h]);
    if (KEY_WARPS > 1) merge_warps(s);
    if (SINKS && blockIdx.z == 0) {  // last, since under a high sink the shares would vanish as halves
        UNROLL for (int h = 0; h < 2; h++) s.raise(h, sink[h]), s.weight[h] += fast_exp2(sink[h] - s.peak[h]);
    }

    const int place = blockIdx.y * KV_HEADS + blockIdx.x;
    float* partials = a.partials + (size_t)place * gridDim.z * QUERIES * PARTIAL;
    UNROLL for (int h = 0; h < 2; h++) {
        if (own_key > 0 || query[h] != own_query + 8 * h) continue;
        float* to = splits > 1 ? partials + (blockIdx.z * QUERIES + query[h]) * PARTIAL : a.out + query_offset(tile, query[h]);
        const float k = splits > 1 ? 1.f : 1.f / s.weight[h];
        if (GATED && splits == 1) {  // apart from the stores, so that the loads overlap
            UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
                const float2 gate = *(const float2*)(a.gates + query_offset(tile, query[h]) + 8 * n + 2 * t);
                s.out[n][2 * h] *= gate.x, s.out[n][2 * h + 1] *= gate.y;
            }
        }
        UNROLL for (int n = 0; n < HEAD_DIM / 8; n++)
            *(float2*)(to + 8 * n + 2 * t) = make_float2(s.out[n][2 * h] * k, s.out[n][2 * h + 1] * k);
        if (splits > 1 && t == 0) *(float2*)(to + HEAD_DIM) = make_float2(s.peak[h], s.weight[h]);
    }
    if (splits == 1) return;
    __threadfence();
    __syncthreads();
    if (!__syncthreads_count(threadIdx.x == 0 && atomicAdd(a.arrivals + place, 1) == splits - 1)) return;
    __threadfence();
    if (threadIdx.x == 0) a.arrivals[place] = 0;
    merge_splits(a, tile, partials, splits);
}
