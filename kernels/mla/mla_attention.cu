// Attention in the latent space over all of a sequence's paged KV cache, with tree masks.
//
// A block takes some heads (x), one tile of a sequence's rows (y) and one split of its keys (z).
// Rows times heads are its queries.
//
// Parameters: ENTRY_BYTES, and those of mla_flash.cuh.
#include "attention/tile.cuh"
#include "mla/mla_flash.cuh"

struct Args {
    const u32* q;        // FP16 [row][head][HEAD_DIM]
    const u8* kv_cache;  // as attention/kv.cuh lays it out
    long long page_bytes;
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
    int block_heads;  // how many heads a block takes
    int padding;
};

// Returns a word of a row's tree mask, extended with ones before it and zeros after it.
__forceinline__ u32 mask_word(const Args& args, int row, int word) {
    if (word < 0) {
        return ~0u;
    }
    return word < args.mask_words ? args.tree_mask[row * args.mask_words + word] : 0u;
}

// Returns 32 bits, of which bit i says whether the row sees key `first_key + i`.
__forceinline__ u32 seen_keys(const Args& args, int row, int first_key) {
    const int bit = first_key - args.visible[row];
    const int word = bit >> 5;  // The shift rounds negative numbers down too.
    return __funnelshift_r(mask_word(args, row, word), mask_word(args, row, word + 1), bit & 31);
}

// The keys of a tile. Those past the end repeat the last.
struct TileKeys {
    const Args& args;
    const Tile& tile;
    const Queries& queries;

    __forceinline__ void copy_step(Stage& stage, int step) const {
        const u32 key = min(step * STEP_KEYS + (int)threadIdx.x / KEY_THREADS, tile.keys - 1);
        const int page = args.page_table[tile.sequence * args.table_pitch + key / PAGE_SIZE];
        const u32 kv_slot = page * PAGE_SIZE + key % PAGE_SIZE;
        copy_entry(stage, args.kv_cache + entry_offset(kv_slot, args.page_bytes, ENTRY_BYTES));
    }

    __forceinline__ bool sees_all(int step) const {
        return (step + 1) * STEP_KEYS <= tile.unmasked_keys;
    }

    __forceinline__ u32 seen(int h, int step) const {
        return seen_keys(args, queries.row(h), step * STEP_KEYS);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    mla_attention(const __grid_constant__ Args args) {
    Shared& shared = *(Shared*)dynamic_shared();

    // Late tiles see the most keys, so they go first.
    const Tile tile = args.tiles[gridDim.y - 1 - blockIdx.y];
    const int first_head = blockIdx.x * args.block_heads;
    const int heads = min(args.block_heads, args.heads - first_head);
    const Queries queries{tile.first_row, first_head, heads, tile.rows * heads};
    const int steps = ceil_div(tile.keys, STEP_KEYS);
    const int split_steps = ceil_div(steps, gridDim.z);
    const int begin = blockIdx.z * split_steps;
    const int end = min(begin + split_steps, steps);
    const bool has_work = queries.has_any_in_warp() && begin < end;
    const TileKeys keys{args, tile, queries};

    await_previous_kernel();
    allow_next_kernel();
    start_copies(shared, keys, begin, end);
    u32 q[WARP_KEY_STRIPS][4];
    load_queries(q, has_work, [&](int h, int pair) {
        const size_t query = (size_t)queries.row(h) * args.heads + queries.head(h);
        return args.q[query * (HEAD_DIM / 2) + pair];
    });

    float accumulators[OUT_TILES][4] = {};
    float row_max[2] = {EMPTY_ROW_MAX, EMPTY_ROW_MAX};
    float row_sum[2] = {};
    attend(shared, keys, begin, end, has_work, q, accumulators, row_max, row_sum);

    #pragma unroll
    for (int h = 0; h < 2; h++) {
        if (queries.index(h) >= queries.count) {
            continue;
        }
        const size_t split_row = (size_t)blockIdx.z * args.rows + queries.row(h);
        const size_t query = split_row * args.heads + queries.head(h);
        if (gridDim.z > 1 && writes_stats()) {
            args.softmax_stats[query] = make_float2(row_max[h], row_sum[h]);
        }
        if (row_sum[h] == 0.f) {
            continue;
        }
        for_each_result(accumulators, h, row_sum[h], [&](int pair, float low, float high) {
            args.out[query * (KV_LORA_RANK / 2) + pair] = pack_f16x2(low, high);
        });
    }
}
