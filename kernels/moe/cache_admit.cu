// Runs the expert cache on the GPU, as LFU with decay. It counts the uses of one layer's top-k
// experts, and gives each miss an empty slot, or else that of the least used expert. It only marks
// the misses; later kernels copy them.
//
// If the CPU's cores take part, only the best-scoring misses in RAM get slots. The others are
// posted to the cores, and stay uncached. Misses on disk are posted to the native reader.
//
// It runs as one block. A thread takes an expert, and then a share of the slots.
//
// Parameters: HAS_DISK, without which an expert that has no copy in RAM is never evicted.
#include "cores/post_experts.cuh"
#include "disk/post_reads.cuh"

// The host allocates the notes without knowing their fields.
static_assert(sizeof(DiskNotes) <= DISK_NOTES_BYTES);
// One search finds the victims of all of a layer's misses.
static_assert(MAX_JOB_PAIRS <= THREADS / 2);

// An expert is worth another's place if its score is so much higher, which is 1.5 times the uses.
constexpr float WORTH_CACHING = 0.585f;

// Each layer has these counters, which count an expert once in a pass.
enum { USES, MISSES, AWAITED_READS, LANDED_GUESSES, LAYER_COUNTERS };

struct Args {
    CoreExperts cores;
    DiskExperts disk;
    Cache cache;
    const int* topk_ids;  // [rows][top_k]
    int* counters;        // passes; then [layer][LAYER_COUNTERS]
    int rows;
    int top_k;
    int layer;
    int num_experts;
    float half_life;  // of a use count, in passes
};

// Returns log2(2^a + 2^b), without overflow.
__forceinline__ float log2_add(float a, float b) {
    return fmaxf(a, b) + log2f(1.f + exp2f(-fabsf(a - b)));
}

// Adds one to a counter for each thread that says so. The whole warp calls this.
__forceinline__ void count(const Args& args, int counter, bool counts) {
    const u32 lanes = __ballot_sync(FULL_MASK, counts);
    if (threadIdx.x % WARP_SIZE == 0 && lanes != 0) {
        atomicAdd(args.counters + 1 + LAYER_COUNTERS * args.layer + counter, __popc(lanes));
    }
}

// Posts some of the misses in RAM to the cores, and returns the status of this thread's expert. The
// whole block calls this. A miss must clearly beat `rival_score` to be fetched beyond the share.
__forceinline__ int share_misses(const Args& args, float share, bool is_in_ram, float score,
                                 u32 rival_score, bool awaits_reads) {
    __shared__ u32 keys[THREADS];
    __shared__ ThreadList in_ram;
    const u32 key = sort_key(score);
    keys[threadIdx.x] = key;
    const int misses = in_ram.assign(is_in_ram);

    // A miss's rank counts those with a higher score, or with the same score and a lower id.
    int rank = -1;
    if (is_in_ram) {
        rank = 0;
        for (int i = 0; i < misses; i++) {
            const int other = in_ram.members[i];
            rank += keys[other] > key || (keys[other] == key && other < threadIdx.x) ? 1 : 0;
        }
    }
    const bool is_worth_caching = is_in_ram && sort_key(score - WORTH_CACHING) > rival_score;
    const int num_fetched =
        count_fetched(args.cores, share, misses, __syncthreads_count(is_worth_caching));

    int status = is_in_ram ? MISSED : CACHED;
    if (rank >= num_fetched) {
        status = ON_CORES + rank - num_fetched;
    }
    const ExpertLocation* locations = args.cache.locations + args.layer * args.num_experts;
    post_experts(args.cores, share, args.topk_ids, args.rows, args.top_k, locations, status,
                 num_fetched, misses - num_fetched, awaits_reads);
    return status;
}

// Gives a slot in VRAM to the expert of each thread that `needs_slot`: the i-th of them gets the
// i-th of the victims. Returns the highest score that it has evicted, as a sort key. The whole
// block calls this.
__forceinline__ u32 admit(const Cache& cache, const Picks& picks, bool needs_slot,
                          const u64* victims) {
    __shared__ ThreadList admitted;
    const int num_admitted = admitted.assign(needs_slot);
    if (threadIdx.x < num_admitted) {
        const int expert = picks.first_expert + admitted.members[threadIdx.x];
        const int slot = victim_slot(victims[threadIdx.x]);
        const int evicted = cache.slot_to_expert[slot];
        const int slot_start = cache.slot_starts[slot];
        if (evicted >= 0) {
            cache.locations[evicted].slot_start = -1;
        }
        cache.slot_to_expert[slot] = expert;
        cache.locations[expert].slot_start = slot_start;
    }

    u32 evicted_score = 0;
    for (int i = 0; i < num_admitted; i++) {
        evicted_score = max(evicted_score, victim_score(victims[i]));
    }
    return evicted_score;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    cache_admit(const __grid_constant__ Args args) {
    __shared__ int uses[THREADS];     // [expert]: how many rows chose it
    __shared__ int tickets[THREADS];  // [expert]: that of a guess which is now urgent, or -1
    __shared__ Posting posting;
    __shared__ float share;  // One thread reads it, because the host may change it at any time.
    const Cache& cache = args.cache;
    const Picks picks = {uses, args.layer * args.num_experts, args.num_experts};
    const int expert = picks.first_expert + threadIdx.x;
    Handoff* handoff = args.cores.link.handoff;
    uses[threadIdx.x] = 0;
    tickets[threadIdx.x] = -1;
    if (threadIdx.x == 0) {
        posting = {};
        share = handoff ? load_from_host(args.cores.share) : 0.f;
    }
    __syncthreads();
    await_previous_kernel();
    allow_next_kernel();

    const bool is_expert = threadIdx.x < args.num_experts;
    const bool absent = is_expert && cache.locations[expert].slot_start < 0;
    const int num_slots = *cache.num_slots;
    float score = is_expert ? cache.scores[expert] : 0.f;
    const int passes =
        args.counters[0] + (args.layer == 0 ? 1 : 0);  // The first layer starts a pass.
    if (HAS_DISK && threadIdx.x == 0) {
        posting.first_number = args.disk.link.notes->posted;
    }
    for (int i = threadIdx.x; i < args.rows * args.top_k; i += THREADS) {
        atomicAdd(uses + args.topk_ids[i], 1);
    }
    __syncthreads();

    static_assert(MAX_GUESSES == WARP_SIZE);
    if (HAS_DISK && threadIdx.x < MAX_GUESSES) {
        count(args, LANDED_GUESSES, judge_guess(cache, args.disk.link, picks, posting, tickets));
    }

    // Rather than old uses decaying, a new one counts twice as much with every half-life.
    const bool used = uses[threadIdx.x] != 0;
    const bool missed = used && absent;
    if (used) {
        const float gain = log2f((float)uses[threadIdx.x] / args.rows) + passes / args.half_life;
        score = log2_add(score, gain);
        cache.scores[expert] = score;
    }
    if (threadIdx.x == 0) {
        args.counters[0] = passes;
    }
    if (handoff && threadIdx.x == 0) {
        handoff->num_pairs = 0;
        handoff->layer_link_bytes = 0;
    }
    if (HAS_DISK && threadIdx.x == 0) {
        args.disk.link.notes->has_stalled = 0;
        args.disk.link.notes->num_write_backs = 0;
    }
    count(args, USES, used);
    count(args, MISSES, missed);
    const int num_misses = __syncthreads_count(missed);

    const bool is_hurried = HAS_DISK && tickets[threadIdx.x] >= 0;
    const bool is_on_disk = HAS_DISK && missed && cache.locations[expert].host_slot < 0;
    const bool is_in_ram = missed && !is_hurried && !is_on_disk;
    int status = missed ? MISSED : CACHED;
    VramVictims vram = {cache, picks, num_slots, 0};
    u32 evicted_score = 0;
    u64 coldest_costly = NO_KEY;
    bool awaits_reads = false;
    if (num_misses > 0) {
        if (HAS_DISK) {
            count(args, AWAITED_READS, is_hurried || is_on_disk);
            awaits_reads = __syncthreads_count(is_hurried || is_on_disk) != 0;
            // The layer's misses use up duplicates first. An expert that counted on one of those
            // for its write-back would stay costly for ever, however cold.
            const int max_misses = args.rows * args.top_k;
            vram.ram_score = RamVictims(cache, args.disk.ram, picks).least_score(max_misses);
        }
        const VramVictims::Survey own = vram.survey();
        if (HAS_DISK) {
            coldest_costly = block_min(own.least_costly);
        }
        const u64* victims = vram.find(num_misses, own.least);
        if (handoff && !handoff->is_late) {
            // An expert that has only passed through from disk is no measure of what VRAM keeps.
            const u64 best = victims[0];
            const bool is_passing = victim_score(best) != 0 && coldest_costly != NO_KEY &&
                                    victim_score(best) < victim_score(coldest_costly);
            const u32 rival_score = victim_score(is_passing ? coldest_costly : best);
            status =
                max(status, share_misses(args, share, is_in_ram, score, rival_score, awaits_reads));
        }
        evicted_score = admit(cache, picks, status == MISSED, victims);
    }
    if (used) {
        cache.locations[expert].status = is_hurried ? reading_status(tickets[threadIdx.x]) : status;
    }

    if (HAS_DISK) {
        post_reads(cache, args.disk, picks, posting, args.rows, is_on_disk, awaits_reads);
    }
    if (HAS_DISK && evicted_score > victim_score(coldest_costly)) {
        plan_write_backs(vram, args.disk.ram, evicted_score, *args.disk.link.notes);
    }
}
