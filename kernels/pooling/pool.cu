// Keeps each token's raw values (STORE), and makes the entry of each pool that a token completes
// (POOL). backend/ops/pooling.py describes the caches. A block takes a token, and a thread takes
// four channels.
//
// A pool's tokens may be other rows of the chunk, so the two steps are separate launches, unless
// there is only one row. A thread then reads back only what it has stored itself.
//
// Parameters: STORE, POOL, DIM, RATIO, GATED, POOLS (2 if they overlap), VALUE_NORM, NORM,
// KV_Q8, ENTRY_BYTES, and those of partial_rope.cuh.
#include "attention/partial_rope.cuh"
#include "indexer/entries.cuh"

struct Args {
    RowTable rows;
    const float* values;             // [token][POOLS][DIM]
    const float* gates;              // likewise, only if GATED
    const float* value_norm_weight;  // [POOLS][DIM], only if VALUE_NORM
    const float* value_norm_bias;
    const float* position_bias;  // [RATIO][POOLS][DIM], only if GATED
    const float* norm_weight;    // [DIM], only if NORM
    const float2* cos_sin;       // [token][ROPE_PAIRS]
    const int* slot_mapping;     // [token], in the pooled cache's page group
    const int* raw_slot_mapping;
    const int* raw_page_table;  // [sequence][rows.table_pitch]
    u8* pages;
    u8* raw_pages;
    long long page_bytes;
    long long raw_page_bytes;
    float eps;
    float value_norm_eps;
};

constexpr int PART_BYTES = (GATED ? 4 : 2) * DIM;  // a token's values and gates for one pool
constexpr int RAW_BYTES = POOLS * PART_BYTES;
constexpr int SPAN = POOLS * RATIO;  // the tokens that an entry covers

static_assert(DIM <= 4 * THREADS);

__forceinline__ void store_f16x4(u8* to, const float (&values)[4]) {
    const u32 low = pack_f16x2(clamp_to_f16(values[0]), clamp_to_f16(values[1]));
    const u32 high = pack_f16x2(clamp_to_f16(values[2]), clamp_to_f16(values[3]));
    *(uint2*)to = make_uint2(low, high);
}

__forceinline__ void load_f16x4(float (&values)[4], const u8* from) {
    const uint2 pairs = *(const uint2*)from;
    values[0] = f16_to_f32(pairs.x);
    values[1] = f16_to_f32(pairs.x >> 16);
    values[2] = f16_to_f32(pairs.y);
    values[3] = f16_to_f32(pairs.y >> 16);
}

// Applies the LayerNorm to a token's values. Those of threads past DIM must be zero.
__forceinline__ void layer_norm(const Args& args, float (&values)[POOLS][4], int channel) {
    __shared__ float scratch[2][WARP_SIZE];
    float sum = 0.f;
    #pragma unroll
    for (int i = 0; i < 4 * POOLS; i++) {
        sum += values[i / 4][i % 4];
    }
    const float mean = block_sum(sum, scratch[0]) / (POOLS * DIM);

    float sum_squares = 0.f;
    #pragma unroll
    for (int i = 0; i < 4 * POOLS; i++) {
        float& value = values[i / 4][i % 4];
        value = channel < DIM ? value - mean : 0.f;
        sum_squares += value * value;
    }
    const float variance = block_sum(sum_squares, scratch[1]) / (POOLS * DIM);
    const float inv_deviation = rsqrtf(variance + args.value_norm_eps);
    if (channel >= DIM) {
        return;
    }
    #pragma unroll
    for (int i = 0; i < 4 * POOLS; i++) {
        const int index = i / 4 * DIM + channel + i % 4;
        float& value = values[i / 4][i % 4];
        value = value * inv_deviation * args.value_norm_weight[index] + args.value_norm_bias[index];
    }
}

__forceinline__ void store_raw(const Args& args, int token, int channel, u8* slot) {
    const size_t first = (size_t)token * POOLS * DIM + channel;
    float values[POOLS][4] = {};
    #pragma unroll
    for (int half = 0; half < POOLS && channel < DIM; half++) {
        load_float4(values[half], args.values + first + half * DIM);
    }
    if (VALUE_NORM) {
        layer_norm(args, values, channel);
    }
    #pragma unroll
    for (int half = 0; half < POOLS && channel < DIM; half++) {
        // The projection has the part for the token's own pool last, and the slot has it first.
        u8* part = slot + (POOLS - 1 - half) * PART_BYTES;
        store_f16x4(part + 2 * channel, values[half]);
        if (GATED) {
            float gates[4];
            load_float4(gates, args.gates + first + half * DIM);
            store_f16x4(part + 2 * (DIM + channel), gates);
        }
    }
}

// Pools four channels of the tokens from `first` on. `parts` has where each one's values start.
__forceinline__ void pool_channels(float (&entry)[4], const Args& args, const u8* const* parts,
                                   int first, int channel) {
    float max_gates[4] = {EMPTY_ROW_MAX, EMPTY_ROW_MAX, EMPTY_ROW_MAX, EMPTY_ROW_MAX};
    float sums[4] = {};
    #pragma unroll 4
    for (int index = first; index < SPAN; index++) {
        float values[4];
        load_f16x4(values, parts[index] + 2 * channel);
        float gates[4] = {};
        float bias[4] = {};
        if (GATED) {
            load_f16x4(gates, parts[index] + 2 * (DIM + channel));
            const int half = index / RATIO;
            load_float4(bias, args.position_bias + (index % RATIO * POOLS + half) * DIM + channel);
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const float gate = gates[i] + bias[i];
            const float max_gate = fmaxf(max_gates[i], gate);
            const float rescale = GATED ? exp2f((max_gates[i] - max_gate) * LOG2_E) : 1.f;
            const float share = GATED ? exp2f((gate - max_gate) * LOG2_E) : 1.f;
            entry[i] = entry[i] * rescale + share * values[i];
            sums[i] = sums[i] * rescale + share;
            max_gates[i] = max_gate;
        }
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        entry[i] /= sums[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) pool(const __grid_constant__ Args args) {
    __shared__ const u8* parts[SPAN];
    __shared__ float unrotated[DIM];
    __shared__ float scratch[WARP_SIZE];
    const int token = blockIdx.x;
    const int channel = 4 * threadIdx.x;
    const Text text = text_of(args.rows, token);
    const int position = text.tokens - 1;
    const bool completes_pool = POOL && (position + 1) % RATIO == 0;
    const int first = const_max(SPAN - 1 - position, 0);  // The first entry overlaps no pool.
    u8* raw_slot =
        args.raw_pages + entry_offset(args.raw_slot_mapping[token], args.raw_page_bytes, RAW_BYTES);
    if (completes_pool) {
        const int* pages = args.raw_page_table + text.table_row;
        for (int index = first + threadIdx.x; index < SPAN; index += THREADS) {
            const int key = text.key_of(position - (SPAN - 1 - index));
            const u32 kv_slot = pages[key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
            const u8* slot = args.raw_pages + entry_offset(kv_slot, args.raw_page_bytes, RAW_BYTES);
            parts[index] = slot + (POOLS - 1 - index / RATIO) * PART_BYTES;
        }
    }
    await_previous_kernel();
    allow_next_kernel();
    if (STORE) {
        store_raw(args, token, channel, raw_slot);
    }
    if (!completes_pool) {
        return;
    }
    __syncthreads();

    float entry[4] = {};
    if (channel < DIM) {
        pool_channels(entry, args, parts, first, channel);
    }
    float inv_rms = 1.f;
    if (NORM) {
        const float sum_squares =
            entry[0] * entry[0] + entry[1] * entry[1] + entry[2] * entry[2] + entry[3] * entry[3];
        inv_rms = rsqrtf(block_sum(sum_squares, scratch) / DIM + args.eps);
    }
    #pragma unroll
    for (int i = 0; i < 4 && channel < DIM; i++) {
        unrotated[channel + i] = entry[i] * inv_rms * (NORM ? args.norm_weight[channel + i] : 1.f);
    }
    __syncthreads();  // After this, no thread reads the raw slot, so it may take the entry.

    const float2* cos_sin = args.cos_sin + (size_t)token * ROPE_PAIRS;
    #pragma unroll
    for (int i = 0; i < 4 && channel < DIM; i++) {
        entry[i] = clamp_to_f16(rotated_value(unrotated, channel + i, cos_sin));
    }
    const u32 kv_slot = args.slot_mapping[token];
    u8* committed = args.pages + kv_slot / PAGE_SIZE * (size_t)args.page_bytes +
                    kv_slot % PAGE_SIZE / RATIO * ENTRY_BYTES;
    const bool is_tree_node = position >= text.visible;
    store_kv<KV_Q8, DIM>(is_tree_node ? raw_slot : committed, channel, entry, channel < DIM);
}
