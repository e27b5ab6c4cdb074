// Flash attention in the latent's space, on tensor cores, over pages and with tree masks.
//
// A block takes some heads (x), one tile of a sequence's rows (y) and one split of its keys (z); rows times heads
// are its queries. Sixteen queries and their results are too long for one warp's registers, so COLUMN_WARPS warps divide
// their columns, and add up their scores through shared memory. Results are means of latents, so halves hold them.
//
// Parameters: KV_LORA_RANK, HEAD_DIM, ENTRY_BYTES, KV_Q8, STEP_KEYS, COLUMN_WARPS, STAGES.
#include "mla/mla.cuh"
#include "attention/tile.cuh"

struct Args {
    const u32* q;           // FP16 [row][head][HEAD_DIM]
    const u8* kv_cache;     // [KV slot][ENTRY_BYTES]
    const Tile* tiles;
    const int* page_table;  // [sequence][table_pitch]
    const int* visible;     // [row]: how many leading keys the row sees
    const u32* tree_mask;   // [row][mask_words]: which of the keys after those it sees
    u32* out;               // FP16 [split][row][head][KV_LORA_RANK]; unwritten if row_sum is 0
    float2* softmax_stats;  // [split][row][head]: row_max and row_sum; only with several splits
    int table_pitch;
    int mask_words;
    int rows;
    int heads;
    int block_heads;        // how many heads a block takes
    int padding;
};

constexpr int KEY_STRIPS = ceil_div(HEAD_DIM / 16, COLUMN_WARPS), VALUE_STRIPS = KV_LORA_RANK / 16 / COLUMN_WARPS;  // of 16 columns, a warp's
static_assert(KV_LORA_RANK % (16 * COLUMN_WARPS) == 0 && THREADS % STEP_KEYS == 0);

using Stage = uint4[STEP_KEYS][HEAD_DIM / 8 + 1];  // padded for ldmatrix

struct Shared {
    Stage stages[STAGES];
    float4 scores[THREADS / 32][STEP_KEYS / 8][32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__forceinline__ void stage_keys(const Args& a, const Tile& tile, Stage& to, int step) {
    constexpr int LANES = THREADS / STEP_KEYS, PIECES = HEAD_DIM / (KV_Q8 ? 16 : 8);
    const int local = threadIdx.x / LANES;
    const u32 key = min(step * STEP_KEYS + local, tile.keys - 1);
    const int page = a.page_table[tile.sequence * a.table_pitch + key / PAGE_SIZE];
    const u8* entry = a.kv_cache + ((size_t)page * PAGE_SIZE + key % PAGE_SIZE) * ENTRY_BYTES;
    if constexpr (KV_Q8) {
        constexpr int ROUNDS = ceil_div(PIECES, LANES);
        uint4 bytes[ROUNDS];  // read first, so that the loads overlap; spare lanes repeat the last piece
        u32 scales[ROUNDS];
        UNROLL for (int r = 0; r < ROUNDS; r++) {
            const int piece = min(r * LANES + (int)threadIdx.x % LANES, PIECES - 1);
            bytes[r] = ((const uint4*)entry)[piece], scales[r] = ((const u16*)(entry + HEAD_DIM))[piece / 2];
        }
        UNROLL for (int r = 0; r < ROUNDS; r++) {
            const int piece = r * LANES + threadIdx.x % LANES;
            const auto two = [&](u32 word, u32 pick) {  // a byte under 0x64 is the half 1024 + byte
                const u32 levels = sub_f16x2(__byte_perm(word ^ 0x80808080u, 0x64646464u, pick), 0x64806480u);
                return fma_f16x2(levels, scales[r] * 0x10001u, 0);
            };
            const auto eight = [&](u32 x, u32 y) {
                return make_uint4(two(x, 0x4140), two(x, 0x4342), two(y, 0x4140), two(y, 0x4342));
            };
            if (piece >= PIECES) continue;
            to[local][2 * piece] = eight(bytes[r].x, bytes[r].y), to[local][2 * piece + 1] = eight(bytes[r].z, bytes[r].w);
        }
    } else {
        UNROLL for (int first = 0; first < PIECES; first += LANES) {
            const int piece = first + threadIdx.x % LANES;
            if (piece < PIECES) cp_async(&to[local][piece], entry + 16 * piece);
        }
    }
}

// Bit i: whether the row sees key `first + i`.
__forceinline__ u32 seen_keys(const Args& a, int row, int first) {
    const int bit = first - a.visible[row], word = bit >> 5;
    const auto bits = [&](int w) { return w < 0 ? ~0u : w < a.mask_words ? a.tree_mask[row * a.mask_words + w] : 0u; };
    return __funnelshift_r(bits(word), bits(word + 1), bit & 31);
}

// A block's queries, of which a lane has two: g and g + 8 of its warp's. Spare ones repeat the last.
struct Queries {
    int first_row, first_head, heads, count;

    __forceinline__ int own(int h) const { return threadIdx.x / 32 / COLUMN_WARPS * 16 + threadIdx.x % 32 / 4 + 8 * h; }
    __forceinline__ int row(int h) const { return first_row + min(own(h), count - 1) / heads; }
    __forceinline__ int head(int h) const { return first_head + min(own(h), count - 1) % heads; }
};

extern "C" __global__ void __launch_bounds__(THREADS) mla_attention(const __grid_constant__ Args a) {
    Shared& s = *(Shared*)dynamic_shared();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, t = lane % 4, part = warp % COLUMN_WARPS;
    const Tile tile = a.tiles[gridDim.y - 1 - blockIdx.y];  // late tiles see the most keys, so they go first
    const int first_head = blockIdx.x * a.block_heads, heads = min(a.block_heads, a.heads - first_head);
    const Queries queries{tile.first_row, first_head, heads, tile.rows * heads};
    const int steps = ceil_div(tile.keys, STEP_KEYS), each = ceil_div(steps, gridDim.z);
    const int begin = blockIdx.z * each, end = min(begin + each, steps);
    const bool busy = warp / COLUMN_WARPS * 16 < queries.count && begin < end;
    const auto inside = [&](int strip) { return HEAD_DIM / 16 % COLUMN_WARPS == 0 || part * KEY_STRIPS + strip < HEAD_DIM / 16; };

    await_previous_kernel();
    allow_next_kernel();
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) stage_keys(a, tile, s.stages[i], begin + i);
        cp_async_commit();
    }
    u32 q[KEY_STRIPS][4];
    UNROLL for (int h = 0; h < 2; h++) {
        const u32* from = a.q + ((size_t)queries.row(h) * a.heads + queries.head(h)) * (HEAD_DIM / 2) + t;
        UNROLL for (int k = 0; k < KEY_STRIPS; k++) UNROLL for (int i = 0; i < 2; i++)
            q[k][2 * i + h] = busy && inside(k) ? from[8 * (part * KEY_STRIPS + k) + 4 * i] : 0;
    }

    float out[2 * VALUE_STRIPS][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, weight[2] = {};
    _Pragma("unroll 1") for (int step = begin; step < end; step++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();  // this step has arrived, and everyone has left the scores and the stage that is refilled next
        if (step + STAGES - 1 < end) stage_keys(a, tile, s.stages[(step - begin + STAGES - 1) % STAGES], step + STAGES - 1);
        cp_async_commit();
        const Stage& now = s.stages[(step - begin) % STAGES];

        float scores[STEP_KEYS / 8][4] = {};
        if (busy) {
            UNROLL for (int k = 0; k < KEY_STRIPS; k++) UNROLL for (int n = 0; n < STEP_KEYS / 16; n++) {
                if (!inside(k)) continue;
                u32 m[4];
                ldmatrix<false>(m, &now[16 * n + lane / 16 * 8 + lane % 8][2 * (part * KEY_STRIPS + k) + lane / 8 % 2]);
                mma(scores[2 * n], q[k][0], q[k][1], q[k][2], q[k][3], m[0], m[1]);
                mma(scores[2 * n + 1], q[k][0], q[k][1], q[k][2], q[k][3], m[2], m[3]);
            }
            UNROLL for (int n = 0; n < STEP_KEYS / 8; n++) store_float4(&s.scores[warp][n][lane].x, scores[n]);
        }
        __syncthreads();
        if (!busy) continue;
        UNROLL for (int other = 1; other < COLUMN_WARPS; other++) UNROLL for (int n = 0; n < STEP_KEYS / 8; n++) {
            float more[4];
            load_float4(more, &s.scores[warp ^ other][n][lane].x);
            UNROLL for (int c = 0; c < 4; c++) scores[n][c] += more[c];
        }
        if ((step + 1) * STEP_KEYS > tile.unmasked_keys) {
            UNROLL for (int h = 0; h < 2; h++) {
                const u32 seen = seen_keys(a, queries.row(h), step * STEP_KEYS) >> 2 * t;
                UNROLL for (int n = 0; n < STEP_KEYS / 8; n++) UNROLL for (int i = 0; i < 2; i++)
                    if (!(seen >> (8 * n + i) & 1)) scores[n][2 * h + i] = minus_infinity();
            }
        }

        u32 shares[STEP_KEYS / 8][2];
        UNROLL for (int h = 0; h < 2; h++) {
            float top = peak[h];
            UNROLL for (int n = 0; n < STEP_KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
            top = warp_max<4>(top);
            const float shrink = fast_exp2(peak[h] - top);
            peak[h] = top, weight[h] *= shrink;
            UNROLL for (int n = 0; n < 2 * VALUE_STRIPS; n++) out[n][2 * h] *= shrink, out[n][2 * h + 1] *= shrink;
            UNROLL for (int n = 0; n < STEP_KEYS / 8; n++) {
                const float x = fast_exp2(scores[n][2 * h] - top), y = fast_exp2(scores[n][2 * h + 1] - top);
                weight[h] += x + y, shares[n][h] = pack_f16x2(x, y);
            }
        }
        UNROLL for (int k = 0; k < STEP_KEYS / 16; k++) UNROLL for (int n = 0; n < VALUE_STRIPS; n++) {
            u32 m[4];
            ldmatrix<true>(m, &now[16 * k + lane % 16][2 * (part * VALUE_STRIPS + n) + lane / 16]);
            const u32 *near = shares[2 * k], *far = shares[2 * k + 1];
            mma(out[2 * n], near[0], near[1], far[0], far[1], m[0], m[1]);
            mma(out[2 * n + 1], near[0], near[1], far[0], far[1], m[2], m[3]);
        }
    }

    UNROLL for (int h = 0; h < 2; h++) weight[h] = warp_sum<4>(weight[h]);
    UNROLL for (int h = 0; h < 2; h++) {
        if (queries.own(h) >= queries.count) continue;
        const size_t query = ((size_t)blockIdx.z * a.rows + queries.row(h)) * a.heads + queries.head(h);
        if (gridDim.z > 1 && part == 0 && t == 0) a.softmax_stats[query] = make_float2(peak[h], weight[h]);
        if (weight[h] == 0.f) continue;
        u32* to = a.out + query * (KV_LORA_RANK / 2) + 8 * part * VALUE_STRIPS + t;
        const float k = 1.f / weight[h];
        UNROLL for (int n = 0; n < 2 * VALUE_STRIPS; n++)
            to[4 * n] = pack_f16x2(clamp_to_f16(out[n][2 * h] * k), clamp_to_f16(out[n][2 * h + 1] * k));
    }
}
