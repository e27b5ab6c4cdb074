// Attention in the latent space over a list of entries for each row, from one or two caches.
//
// A block takes some heads (x) of one row (y), and one split of its list (z). It looks up the
// addresses of many steps' entries at once, so that few copies wait for a pick and a page table.
//
// Parameters: SOURCES, and those of mla_flash.cuh and mla_output.cuh. With FLOAT_IO, the queries
// are floats too, and do not yet carry the scale.
#include "indexer/entries.cuh"
#include "mla/mla_flash.cuh"
#include "mla/mla_output.cuh"

// Says which of a cache's entries a row attends to: its picks, a window, or else all that it sees.
struct KeySource {
    Entries entries;
    const int* picks;  // [row][width], or null
    int width;         // of the picks or of the window; 0 for all
    int ratio;
};

struct Args {
    KeySource sources[2];
    RowTable rows;
    LatentOutput out;       // only with one split
    const void* q;          // [row][head][HEAD_DIM]
    const float* sinks;     // [head], or null
    u32* partials;          // FP16 [split][row][head][KV_LORA_RANK]; unwritten if row_sum is 0
    float2* softmax_stats;  // [split][row][head]: row_max and row_sum
    float scale;
    int padding;
};

constexpr int BLOCK_HEADS = WARPS / COLUMN_WARPS * 16;
constexpr int TABLE_KEYS = 512;
constexpr int TABLE_STEPS = TABLE_KEYS / STEP_KEYS;

// Returns how many entries the block's row takes from a source. The whole block must call this.
__forceinline__ int count_keys(const KeySource& source, const Text& text, float* scratch) {
    if (!source.picks) {
        const int seen = text.tokens / source.ratio;
        return source.width ? min(seen, source.width) : seen;
    }
    const int* picks = source.picks + (size_t)blockIdx.y * source.width;
    int count = 0;
    #pragma unroll 8
    for (int i = threadIdx.x; i < source.width; i += THREADS) {
        count += picks[i] != NO_KEY;
    }
    return (int)block_sum((float)count, scratch);
}

// Returns the address of one of the `count` entries that the block's row takes from a source.
__forceinline__ const u8* locate(const KeySource& source, const Text& text, int index, int count) {
    int key;
    if (source.picks) {
        key = source.picks[(size_t)blockIdx.y * source.width + index];
    } else {
        key = text.key_of_entry(text.tokens / source.ratio - count + index, source.ratio);
    }
    return entry_address(source.entries, source.ratio, text, key);
}

// A row's keys: the first source's, and then the second's. Those past the end repeat the last.
struct ListedKeys {
    const Args& args;
    const Text& text;
    const u8** table;  // [TABLE_KEYS], in shared memory
    int first_count;
    int count;
    int begin;  // the block's first step
    int end;

    __forceinline__ void fill_table(int first_step) const {
        const int num_keys = min(end - first_step, TABLE_STEPS) * STEP_KEYS;
        #pragma unroll 1
        for (int i = threadIdx.x; i < num_keys; i += THREADS) {
            const int index = min(first_step * STEP_KEYS + i, count - 1);
            if (SOURCES == 1 || index < first_count) {
                table[i] = locate(args.sources[0], text, index, first_count);
            } else {
                table[i] = locate(args.sources[1], text, index - first_count, count - first_count);
            }
        }
        __syncthreads();
    }

    // One of the barriers of `attend` lies between the last reading of the table and its refill.
    __forceinline__ void copy_step(Stage& stage, int step) const {
        const int table_step = (step - begin) % TABLE_STEPS;
        if (table_step == 0) {
            fill_table(step);
        }
        copy_entry(stage, table[table_step * STEP_KEYS + threadIdx.x / KEY_THREADS]);
    }

    __forceinline__ bool sees_all(int step) const {
        return (step + 1) * STEP_KEYS <= count;
    }

    __forceinline__ u32 seen(int h, int step) const {
        return (1u << (count - step * STEP_KEYS)) - 1;
    }
};

// Returns two values of a query as FP16, with the scale of the scores and a factor of log2(e).
__forceinline__ u32 query_pair(const Args& args, size_t query, int pair) {
    const size_t index = query * (HEAD_DIM / 2) + pair;
    if (!FLOAT_IO) {
        return ((const u32*)args.q)[index];
    }
    const float2 values = ((const float2*)args.q)[index];
    const float scale = args.scale * LOG2_E;
    return pack_f16x2(clamp_to_f16(values.x * scale), clamp_to_f16(values.y * scale));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    mla_gather(const __grid_constant__ Args args) {
    __shared__ const u8* table[TABLE_KEYS];
    __shared__ float scratch[2][WARP_SIZE];
    Shared& shared = *(Shared*)dynamic_shared();
    const int row = blockIdx.y;
    const int first_head = blockIdx.x * BLOCK_HEADS;
    const int heads = min(BLOCK_HEADS, args.out.heads - first_head);
    const Queries queries{row, first_head, heads, heads};
    const Text text = text_of(args.rows, row);

    // A sink is a key that the first split has seen before it starts, and whose value is zero.
    float row_max[2] = {EMPTY_ROW_MAX, EMPTY_ROW_MAX};
    float row_sum[2] = {};
    if (args.sinks && blockIdx.z == 0) {
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            row_max[h] = fmaxf(args.sinks[queries.head(h)] * LOG2_E, EMPTY_ROW_MAX);
            row_sum[h] = threadIdx.x % 4 == 0 ? 1.f : 0.f;
        }
    }

    await_previous_kernel();
    allow_next_kernel();
    u32 q[WARP_KEY_STRIPS][4];
    load_queries(q, queries.has_any_in_warp(), [&](int h, int pair) {
        return query_pair(args, (size_t)row * args.out.heads + queries.head(h), pair);
    });

    const int first_count = count_keys(args.sources[0], text, scratch[0]);
    const int second_count = SOURCES > 1 ? count_keys(args.sources[1], text, scratch[1]) : 0;
    const int count = first_count + second_count;
    const int steps = ceil_div(count, STEP_KEYS);
    const int split_steps = ceil_div(steps, gridDim.z);
    const int begin = blockIdx.z * split_steps;
    const int end = min(begin + split_steps, steps);
    const ListedKeys keys{args, text, table, first_count, count, begin, end};
    start_copies(shared, keys, begin, end);
    float accumulators[OUT_TILES][4] = {};
    attend(shared, keys, begin, end, queries.has_any_in_warp(), q, accumulators, row_max, row_sum);

    #pragma unroll
    for (int h = 0; h < 2; h++) {
        if (queries.index(h) >= queries.count) {
            continue;
        }
        const u32 query = row * args.out.heads + queries.head(h);
        if (gridDim.z == 1) {
            for_each_result(accumulators, h, row_sum[h], [&](int pair, float low, float high) {
                store_output(args.out, query, pair, low, high);
            });
            continue;
        }
        const size_t partial = (size_t)blockIdx.z * gridDim.y * args.out.heads + query;
        if (writes_stats()) {
            args.softmax_stats[partial] = make_float2(row_max[h], row_sum[h]);
        }
        if (row_sum[h] != 0.f) {
            for_each_result(accumulators, h, row_sum[h], [&](int pair, float low, float high) {
                args.partials[partial * LATENT_PAIRS + pair] = pack_f16x2(low, high);
            });
        }
    }
}
