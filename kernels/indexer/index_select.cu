// Finds each row's TOP_K best entries exactly, and lists its picks. A block takes a row.
//
// A long row is read only twice. The first reading finds the maxima of CAPACITY interleaved groups
// of scores. At least TOP_K scores reach the TOP_K-th largest of those, and seldom half as many
// more. The second reading collects them in shared memory, where the choice is made. If they do not
// fit, it is made among all the scores.
//
// Parameters: RATIO, TOP_K, EXPAND, WIDTH.
#include "indexer/block_select.cuh"
#include "indexer/entries.cuh"

struct Args {
    RowTable rows;
    const float* scores;  // [block][score_pitch], which is a multiple of 4
    int* picks;           // [row][WIDTH]
    int score_pitch;
    int first_row;
};

constexpr int CAPACITY = 4 * THREADS;

struct Shared {
    SelectScratch scratch;
    u32 keys[CAPACITY];  // first the groups' maxima, and then the candidates' scores, as sort keys
    int candidates[CAPACITY];
    int best[TOP_K];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Fills `shared.candidates` with the entries that may be among the best, in order. Returns their
// number, which may be more than fit.
__forceinline__ int collect_candidates(Shared& shared, const float* scores, int count) {
    u32 maxima[4] = {};
    #pragma unroll 8
    for (int first = 4 * threadIdx.x; first < count; first += CAPACITY) {
        float loaded[4];
        load_float4(loaded, scores + first);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            maxima[i] = max(maxima[i], first + i < count ? sort_key(loaded[i]) : 0u);
        }
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        shared.keys[i * THREADS + threadIdx.x] = maxima[i];
    }

    const auto maximum_at = [&](int group) {
        return shared.keys[group];
    };
    const u32 bound = find_threshold(shared.scratch, CAPACITY, TOP_K, maximum_at).key;
    const auto score_at = [&](int entry) {
        return sort_key(scores[entry]);
    };
    return compact(shared.scratch, count, {bound, TOP_K}, score_at, [&](int place, int entry) {
        if (place < CAPACITY) {
            shared.candidates[place] = entry;
        }
    });
}

// Fills `shared.best` with the best of more than TOP_K entries, in order.
__forceinline__ void find_best(Shared& shared, const float* scores, int count) {
    const bool can_narrow = count > CAPACITY && 2 * TOP_K <= CAPACITY;
    const int candidates = can_narrow ? collect_candidates(shared, scores, count) : count;
    if (can_narrow && candidates <= CAPACITY) {
        for (int i = threadIdx.x; i < candidates; i += THREADS) {
            shared.keys[i] = sort_key(scores[shared.candidates[i]]);
        }
        const auto key_at = [&](int i) {
            return shared.keys[i];
        };
        const Threshold threshold = find_threshold(shared.scratch, candidates, TOP_K, key_at);
        compact(shared.scratch, candidates, threshold, key_at,
                [&](int place, int i) { shared.best[place] = shared.candidates[i]; });
    } else {
        const auto key_at = [&](int entry) {
            return sort_key(scores[entry]);
        };
        const Threshold threshold = find_threshold(shared.scratch, count, TOP_K, key_at);
        compact(shared.scratch, count, threshold, key_at,
                [&](int place, int entry) { shared.best[place] = entry; });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    index_select(const __grid_constant__ Args args) {
    Shared& shared = *(Shared*)dynamic_shared();
    const int row = args.first_row + blockIdx.x;
    const Text text = text_of(args.rows, row);
    const int entries = text.tokens / RATIO;
    await_previous_kernel();
    allow_next_kernel();
    if (entries > TOP_K) {
        find_best(shared, args.scores + (size_t)blockIdx.x * args.score_pitch, entries);
    }

    constexpr int ENTRY_PICKS = EXPAND ? RATIO : 1;  // These are its last tokens.
    const int entry_picks = min(entries, TOP_K) * ENTRY_PICKS;
    const int tail_picks = EXPAND ? text.tokens % RATIO : 0;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
        int key = NO_KEY;
        if (i < entry_picks) {
            const int entry = entries > TOP_K ? shared.best[i / ENTRY_PICKS] : i / ENTRY_PICKS;
            key = text.key_of((entry + 1) * RATIO - ENTRY_PICKS + i % ENTRY_PICKS);
        } else if (i < entry_picks + tail_picks) {
            key = text.key_of(entries * RATIO + i - entry_picks);
        }
        args.picks[(size_t)row * WIDTH + i] = key;
    }
}
