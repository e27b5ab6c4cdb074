// Scores the cached keys that each row sees, on tensor cores: the sum over heads of
// weight * relu(q . key). A row that may pick all that it sees gets no scores.
//
// Warps work alone, with no shared memory. Each keeps the queries of WARP_ROWS rows in registers,
// and streams one split of the keys past them, 16 at a time. Neighbouring warps take the same
// split, so they share its keys in the L1 cache. Lane t of a quad feeds the tensor core the t-th
// quarter of each run of 32 values, on both sides.
//
// Parameters: HEADS, HEAD_DIM, RATIO, TOP_K, WARP_ROWS.
#include "indexer/entries.cuh"

struct Args {
    Entries keys;
    RowTable rows;
    const uint4* q;             // FP16 [row][HEADS][HEAD_DIM]
    const float* head_weights;  // [row][HEADS], or null for ones
    float* scores;              // [row - first_row][score_pitch]
    int score_pitch;
    int first_row;
    int end_row;
    int splits;
};

constexpr int RUNS = HEAD_DIM / 32;
constexpr int HEAD_TILES = ceil_div(HEADS, 8);  // An `mma` takes 16 keys and 8 heads.
constexpr int STEP_KEYS = 16;

// A lane's part of the warp's queries. Heads past the last have no weight.
struct Queries {
    uint4 values[WARP_ROWS][HEAD_TILES][RUNS];  // of head `quad` in each tile
    float weights[WARP_ROWS][HEAD_TILES][2];    // of heads 2 * quad_lane and the next
};

// A lane's part of a step's keys: numbers `quad` and `quad + 8`.
struct Keys {
    uint4 values[2][RUNS];
};

__forceinline__ void load_queries(Queries& queries, const Args& args, int first_row) {
    const int quad = threadIdx.x % WARP_SIZE / 4;
    const int quad_lane = threadIdx.x % 4;
    #pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        const size_t first_head = (size_t)min(first_row + r, args.end_row - 1) * HEADS;
        #pragma unroll
        for (int tile = 0; tile < HEAD_TILES; tile++) {
            const uint4* q = args.q + (first_head + min(8 * tile + quad, HEADS - 1)) * (4 * RUNS);
            #pragma unroll
            for (int run = 0; run < RUNS; run++) {
                queries.values[r][tile][run] = q[4 * run + quad_lane];
            }
            #pragma unroll
            for (int i = 0; i < 2; i++) {
                const int head = 8 * tile + 2 * quad_lane + i;
                float weight = 0.f;
                if (head < HEADS) {
                    weight = args.head_weights ? args.head_weights[first_head + head] : 1.f;
                }
                queries.weights[r][tile][i] = weight;
            }
        }
    }
}

// Loads the entries from `first` on. Those from `end` on repeat the last.
__forceinline__ void load_keys(Keys& keys, const Args& args, const Text& text, int first, int end) {
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        const int entry = min(first + (int)threadIdx.x % WARP_SIZE / 4 + 8 * h, end - 1);
        const u8* address = entry_address(args.keys, RATIO, text, text.key_of_entry(entry, RATIO));
        #pragma unroll
        for (int run = 0; run < RUNS; run++) {
            keys.values[h][run] = ((const uint4*)address)[4 * run + threadIdx.x % 4];
        }
    }
}

// Returns one row's score of key `quad` to even lanes, and that of key `quad + 8` to odd ones.
__forceinline__ float score_keys(const Keys& keys, const Queries& queries, int r) {
    float products[HEAD_TILES][4] = {};
    #pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const uint4 upper = keys.values[0][run];
        const uint4 lower = keys.values[1][run];
        #pragma unroll
        for (int tile = 0; tile < HEAD_TILES; tile++) {
            const uint4 q = queries.values[r][tile][run];
            mma(products[tile], upper.x, lower.x, upper.y, lower.y, q.x, q.y);
            mma(products[tile], upper.z, lower.z, upper.w, lower.w, q.z, q.w);
        }
    }

    float sums[2] = {};
    #pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
        #pragma unroll
        for (int c = 0; c < 4; c++) {
            sums[c / 2] += queries.weights[r][tile][c % 2] * fmaxf(products[tile][c], 0.f);
        }
    }
    const bool is_odd = threadIdx.x % 2;
    float score = is_odd ? sums[1] : sums[0];
    score += __shfl_xor_sync(FULL_MASK, is_odd ? sums[0] : sums[1], 1);
    return score + __shfl_xor_sync(FULL_MASK, score, 2);
}

// Scores a text's entries from `begin` to `end`. The warp's row r keeps those before `row_ends[r]`.
__forceinline__ void score_range(const Args& args, const Queries& queries, const Text& text,
                                 int begin, int end, int first_row,
                                 const int (&row_ends)[WARP_ROWS]) {
    const int quad_lane = threadIdx.x % 4;
    const int lane_key = threadIdx.x % WARP_SIZE / 4 + 8 * quad_lane;
    float* scores = args.scores + (size_t)(first_row - args.first_row) * args.score_pitch;
    Keys next;
    load_keys(next, args, text, begin, end);
    #pragma unroll 1
    for (int first = begin; first < end; first += STEP_KEYS) {
        const Keys keys = next;
        if (first + STEP_KEYS < end) {
            load_keys(next, args, text, first + STEP_KEYS, end);
        }
        #pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            const float score = score_keys(keys, queries, r);
            if (quad_lane < 2 && first + lane_key < row_ends[r]) {
                scores[r * args.score_pitch + first + lane_key] = score;
            }
        }
    }
}

__forceinline__ bool must_choose(const Text& text) {
    return text.tokens / RATIO > TOP_K;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    index_score(const __grid_constant__ Args args) {
    const int warp = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
    const int row_groups = ceil_div(args.end_row - args.first_row, WARP_ROWS);
    const int first_row = args.first_row + warp % row_groups * WARP_ROWS;
    const int num_rows = min(WARP_ROWS, args.end_row - first_row);
    const int split = warp / row_groups;

    // The rows of one sequence share its committed entries.
    int table_rows[WARP_ROWS];
    int committed[WARP_ROWS];
    #pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        const Text text = text_of(args.rows, first_row + min(r, num_rows - 1));
        table_rows[r] = text.table_row;
        committed[r] = r < num_rows && must_choose(text) ? text.visible / RATIO : 0;
    }
    await_previous_kernel();
    allow_next_kernel();
    if (split >= args.splits) {
        return;
    }
    Queries queries;
    load_queries(queries, args, first_row);

    // Each row has two turns. In the first, a sequence's first row scores the committed entries
    // for all of its rows. In the second, a tree's node scores those of its own path.
    int previous_table_row = -1;
    #pragma unroll 1
    for (int turn = 0; turn < 2 * num_rows; turn++) {
        const int row = turn / 2;
        Text text = text_of(args.rows, first_row + row);
        int row_ends[WARP_ROWS];
        int begin = 0;
        int end = 0;
        if (turn % 2 == 0 && text.table_row != previous_table_row) {
            previous_table_row = text.table_row;
            #pragma unroll
            for (int r = 0; r < WARP_ROWS; r++) {
                row_ends[r] = table_rows[r] == text.table_row ? committed[r] : 0;
                end = max(end, row_ends[r]);
            }
            text.visible = end * RATIO;  // Later rows see more than this one.
            const int split_keys = ceil_div(ceil_div(end, STEP_KEYS), args.splits) * STEP_KEYS;
            begin = split * split_keys;
            end = min(end, begin + split_keys);
        } else if (turn % 2 == 1 && split == args.splits - 1 && must_choose(text)) {
            begin = text.visible / RATIO;
            end = text.tokens / RATIO;
            #pragma unroll
            for (int r = 0; r < WARP_ROWS; r++) {
                row_ends[r] = r == row ? end : 0;
            }
        }
        if (begin < end) {
            score_range(args, queries, text, begin, end, first_row, row_ends);
        }
    }
}
