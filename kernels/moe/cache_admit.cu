// Runs the expert cache on the GPU, as LFU with decay. It counts the uses of one layer's top-k
// experts, and gives each miss an empty slot, or else that of the least used expert. It only marks
// the misses; later kernels copy them.
//
// If the CPU's cores take part, only the best-scoring misses get slots. The others are posted to
// the cores, and stay uncached.
//
// It runs as one block. A thread takes an expert, and then a share of the slots.
#include "cores/post_experts.cuh"

using u64 = unsigned long long;

// A miss is worth caching if its score is so much above the victim's, which is 1.5 times the uses.
constexpr float WORTH_CACHING = 0.585f;

struct Args {
    CoreExperts cores;
    const int* topk_ids;        // [rows][top_k]
    ExpertLocation* locations;  // [layer][num_experts]
    float* scores;              // [layer][num_experts]: log2 of the decaying use count
    int* slot_to_expert;        // [slot]: an index into `locations`, or -1 if the slot is empty
    const int* slot_starts;     // [slot], as in ExpertLocation
    const int* num_slots;       // above the floor. An argument would be frozen in a CUDA graph.
    int* counters;              // passes; then uses and misses, by layer
    int rows;
    int top_k;
    int layer;
    int num_experts;
    float half_life;  // of a use count, in passes
};

// Returns the best victim among this thread's slots, sparing the experts that this layer needs and
// those that could not be fetched again. A victim's key is its score and then its slot, so the
// least key is the one to evict.
__forceinline__ u64 thread_victim(const Args& args, int num_slots, const int* uses) {
    u64 victim = ~0ull;
    #pragma unroll 4
    for (int slot = threadIdx.x; slot < num_slots; slot += THREADS) {
        const int holder = args.slot_to_expert[slot];
        const bool is_empty = holder < 0;
        const u32 score = is_empty ? 0 : sort_key(args.scores[holder]);
        const bool is_locked = !is_empty && args.locations[holder].host_slot < 0;
        const u32 in_layer = holder - args.layer * args.num_experts;  // Earlier layers wrap around.
        const bool is_needed = in_layer < args.num_experts && uses[in_layer] != 0;
        const u64 key = ((u64)score << 32) | slot;
        if (key < victim && !is_locked && !is_needed) {
            victim = key;
        }
    }
    return victim;
}

__forceinline__ u64 warp_min(u64 key) {
    #pragma unroll
    for (int offset = WARP_SIZE / 2; offset > 0; offset /= 2) {
        const u64 other = __shfl_xor_sync(FULL_MASK, key, offset);
        key = other < key ? other : key;
    }
    return key;
}

// Returns log2(2^a + 2^b), without overflow.
__forceinline__ float log2_add(float a, float b) {
    return fmaxf(a, b) + log2f(1.f + exp2f(-fabsf(a - b)));
}

// Returns how many of the misses have a higher score than this thread's expert, or the same score
// and a lower id.
__forceinline__ int rank_among_misses(const u32* miss_masks, const u32* keys, int num_experts) {
    const u32 key = keys[threadIdx.x];
    int rank = 0;
    for (int word = 0; word < ceil_div(num_experts, WARP_SIZE); word++) {
        for (u32 bits = miss_masks[word]; bits != 0; bits &= bits - 1) {
            const int other = WARP_SIZE * word + __ffs(bits) - 1;
            const bool beats = keys[other] > key || (keys[other] == key && other < threadIdx.x);
            rank += beats ? 1 : 0;
        }
    }
    return rank;
}

// Posts some of the misses to the cores, and returns the status of this thread's expert. The whole
// block calls this, each thread with its best victim.
__forceinline__ int share_misses(const Args& args, float share, const u32* miss_masks, int misses,
                                 float score, u64 victim) {
    __shared__ u32 keys[THREADS];
    __shared__ u64 warp_victims[WARPS];
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    keys[threadIdx.x] = sort_key(score);
    const u64 warp_victim = warp_min(victim);
    if (lane == 0) {
        warp_victims[warp] = warp_victim;
    }
    __syncthreads();

    const u32 victim_key = warp_min(warp_victims[lane]) >> 32;
    const bool missed = (miss_masks[warp] >> lane) & 1;
    const int rank = missed ? rank_among_misses(miss_masks, keys, args.num_experts) : -1;
    const bool is_worth_caching = missed && sort_key(score - WORTH_CACHING) > victim_key;
    const int num_fetched =
        count_fetched(args.cores, share, misses, __syncthreads_count(is_worth_caching));

    int status = missed ? MISSED : CACHED;
    if (rank >= num_fetched) {
        status = ON_CORES + rank - num_fetched;
    }
    const ExpertLocation* locations = args.locations + args.layer * args.num_experts;
    post_experts(args.cores, share, args.topk_ids, args.rows, args.top_k, locations, status,
                 num_fetched, misses - num_fetched);
    return status;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cache_admit(const __grid_constant__ Args args) {
    static_assert(WARPS == WARP_SIZE);
    __shared__ int uses[THREADS];           // [expert]: how many rows chose it
    __shared__ u32 miss_masks[WARPS];       // a bit for each expert
    __shared__ u64 warp_victims[2][WARPS];  // Two sets alternate, so a miss needs one barrier.
    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x / WARP_SIZE;
    const int layer_start = args.layer * args.num_experts;
    const int expert = layer_start + threadIdx.x;
    uses[threadIdx.x] = 0;
    Handoff* handoff = args.cores.link.handoff;
    // One thread reads the share, because the host may change it at any time.
    __shared__ float share;
    if (handoff && threadIdx.x == 0) {
        share = load_from_host(args.cores.share);
    }
    __syncthreads();
    await_previous_kernel();
    allow_next_kernel();

    const bool is_expert = threadIdx.x < args.num_experts;
    const bool absent = is_expert && args.locations[expert].slot_start < 0;
    const int num_slots = *args.num_slots;
    float score = is_expert ? args.scores[expert] : 0.f;
    const int passes =
        args.counters[0] + (args.layer == 0 ? 1 : 0);  // The first layer starts a pass.
    for (int i = threadIdx.x; i < args.rows * args.top_k; i += THREADS) {
        atomicAdd(uses + args.topk_ids[i], 1);
    }
    __syncthreads();

    // Rather than old uses decaying, a new one counts twice as much with every half-life.
    const bool used = uses[threadIdx.x] != 0;
    const bool missed = used && absent;
    if (used) {
        const float gain = log2f((float)uses[threadIdx.x] / args.rows) + passes / args.half_life;
        score = log2_add(score, gain);
        args.scores[expert] = score;
        args.locations[expert].status = missed ? MISSED : CACHED;
    }
    if (handoff && threadIdx.x == 0) {
        handoff->num_pairs = 0;
        handoff->layer_link_bytes = 0;
    }

    const u32 used_lanes = __ballot_sync(FULL_MASK, used);
    const u32 missed_lanes = __ballot_sync(FULL_MASK, missed);
    if (lane == 0) {
        miss_masks[warp] = missed_lanes;
    }
    if (lane == 0 && used_lanes != 0) {
        int* layer_uses = args.counters + 1 + 2 * args.layer;
        atomicAdd(layer_uses, __popc(used_lanes));
    }
    const int misses = __syncthreads_count(missed);
    if (threadIdx.x == 0) {
        args.counters[0] = passes;
        int* layer_misses = args.counters + 2 + 2 * args.layer;
        atomicAdd(layer_misses, misses);
    }
    if (misses == 0) {
        return;
    }

    u64 victim = thread_victim(args, num_slots, uses);
    int num_fetched = misses;
    if (handoff && !handoff->is_late) {
        const int status = share_misses(args, share, miss_masks, misses, score, victim);
        if (missed) {
            args.locations[expert].status = status;
        }
        const u32 fetched_lanes = __ballot_sync(FULL_MASK, status == MISSED);
        if (lane == 0) {
            miss_masks[warp] = fetched_lanes;
        }
        num_fetched = __syncthreads_count(status == MISSED);
    }

    // For each miss in turn, the thread with the block's best victim evicts it and finds another.
    for (int word = 0, turn = 0; turn < num_fetched; word++) {
        for (u32 bits = miss_masks[word]; bits != 0; bits &= bits - 1) {
            const u64 warp_victim = warp_min(victim);
            if (lane == 0) {
                warp_victims[turn % 2][warp] = warp_victim;
            }
            __syncthreads();
            if (warp_min(warp_victims[turn % 2][lane]) == victim) {
                const int slot = (int)victim;
                const int admitted = layer_start + WARP_SIZE * word + __ffs(bits) - 1;
                const int evicted = args.slot_to_expert[slot];
                if (evicted >= 0) {
                    args.locations[evicted].slot_start = -1;
                }
                args.slot_to_expert[slot] = admitted;
                args.locations[admitted].slot_start = args.slot_starts[slot];
                if (turn + 1 < num_fetched) {
                    victim = thread_victim(args, num_slots, uses);
                }
            }
            turn++;
        }
    }
}
