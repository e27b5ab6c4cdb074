// Divides a layer's misses between the link and the cores, and posts the cores' job.
//
// The link fetches whole experts, which are cached. That alone would balance the two sides only to
// within an expert. So the GPU also *borrows* the first rows of down from each of the cores'
// experts. It fetches those into scratch memory while the cores compute gate and up.
#pragma once
#include "cores/handoff.cuh"
#include "moe/experts.cuh"

// Describes one layer's experts to the cores.
struct CoreExperts {
    CoreLink link;
    const float* share;    // of the missed bytes that the cores should take, in pinned RAM
    const u8* host_slots;  // as the cores address them
    const float* x;        // [token][n_embd]
    ExpertMatrix matrices[3];
    long long slot_bytes;
    int types[3];
    int expert_bytes;
    int down_row_bytes;
    int scratch_bytes;  // for borrowed rows
    int gate_function;
    float gate_limit;
};

// Returns how many of the misses the link fetches whole.
__forceinline__ int count_fetched(const CoreExperts& args, float share, int misses,
                                  int worth_caching) {
    if (share >= 1.f) {
        return 0;
    }
    const int fetched = (int)((1.f - share) * misses);

    // Gate and up cannot be borrowed, and may take the cores longer than one more fetch would take.
    const float down_bytes = (float)args.matrices[MATRIX_DOWN].rows * args.down_row_bytes;
    const float min_core_load = (misses - fetched) * (1.f - down_bytes / args.expert_bytes);
    const bool cores_would_lag = min_core_load * (1.f - share) > (fetched + 1) * share;
    return cores_would_lag || worth_caching > fetched ? min(fetched + 1, misses) : fetched;
}

// Returns how many rows of down the GPU borrows from each of the cores' experts.
__forceinline__ int count_borrowed(const CoreExperts& args, float share, int fetched,
                                   int on_cores) {
    const float spare_experts = fmaxf((1.f - share) * (fetched + on_cores) - fetched, 0.f);
    const int wanted_bytes = (int)(spare_experts * args.expert_bytes / on_cores);
    const int room_bytes = args.scratch_bytes / on_cores / 16 * 16;
    const int rows = min(wanted_bytes, room_bytes) / args.down_row_bytes;
    return min(rows, args.matrices[MATRIX_DOWN].rows);
}

// Writes one of the job's pairs.
__forceinline__ void write_job_pair(const CoreExperts& args, const ExpertLocation& location,
                                    int expert, int token, JobPair& out) {
    JobPair pair = {};
    const u8* slot = args.host_slots + location.host_slot * args.slot_bytes;
    #pragma unroll
    for (int which = MATRIX_GATE; which <= MATRIX_DOWN; which++) {
        pair.data[which] = slot + location.offsets[which];
    }
    #pragma unroll
    for (int which = MATRIX_GATE; which <= MATRIX_UP; which++) {
        const float* scale = matrix_of(args.matrices[which], expert, nullptr).scale;
        pair.scales[which] = scale ? *scale : 1.f;
    }
    pair.token = token;
    out = pair;
}

// Writes the biases of each pair's gate and up. They live in VRAM, with the router.
__forceinline__ void write_biases(const CoreExperts& args, const int* topk_ids, int num_pairs,
                                  float* out) {
    const int n_ff = args.matrices[MATRIX_GATE].rows;
    for (int i = threadIdx.x; i < num_pairs * 2 * n_ff; i += THREADS) {
        const int expert = topk_ids[args.link.handoff->pairs[i / (2 * n_ff)]];
        const float* bias = matrix_of(args.matrices[i / n_ff % 2], expert, nullptr).bias;
        out[i] = bias ? bias[i % n_ff] : 0.f;
    }
}

// Posts the experts whose status is ON_CORES or above, if there are any. The whole block calls
// this, and thread i gives the status of expert i.
__forceinline__ void post_experts(const CoreExperts& args, float share, const int* topk_ids,
                                  int num_tokens, int top_k, const ExpertLocation* locations,
                                  int status, int num_fetched, int num_on_cores,
                                  bool awaits_reads) {
    static_assert(THREADS >= MAX_JOB_PAIRS);
    __shared__ int expert_statuses[THREADS];
    __shared__ int pair_statuses[THREADS];
    Handoff& handoff = *args.link.handoff;
    if (threadIdx.x == 0) {
        handoff.started_ns = clock_ns();
        handoff.layer_link_bytes = (long long)num_fetched * args.expert_bytes;
    }
    if (num_on_cores == 0) {
        return;
    }

    const int n_embd = args.matrices[MATRIX_DOWN].rows;
    const int n_ff = args.matrices[MATRIX_GATE].rows;
    float* inputs = job_inputs(args.link);
    for (int i = 4 * threadIdx.x; i < num_tokens * n_embd; i += 4 * THREADS) {
        *(float4*)(inputs + i) = *(const float4*)(args.x + i);
    }
    expert_statuses[threadIdx.x] = status;
    __syncthreads();

    // From here on a thread takes a pair. The job has them in order of status, and then of token.
    const int pair = threadIdx.x;
    const int all_pairs = num_tokens * top_k;
    const int expert = pair < all_pairs ? topk_ids[pair] : 0;
    const int pair_status = pair < all_pairs ? expert_statuses[expert] : CACHED;
    pair_statuses[pair] = pair_status;
    const int num_pairs = __syncthreads_count(pair_status >= ON_CORES);

    Job& job = args.link.mailbox->job;
    if (pair_status >= ON_CORES) {
        int position = 0;
        for (int other = 0; other < all_pairs; other++) {
            const int other_status = pair_statuses[other];
            const bool is_before =
                other_status < pair_status || (other_status == pair_status && other < pair);
            position += other_status >= ON_CORES && is_before ? 1 : 0;
        }
        handoff.pairs[position] = pair;
        write_job_pair(args, locations[expert], expert, pair / top_k, job.pairs[position]);
    }

    const bool has_biases = args.matrices[MATRIX_GATE].bias || args.matrices[MATRIX_UP].bias;
    if (threadIdx.x == 0) {
        const int borrowed_rows = count_borrowed(args, share, num_fetched, num_on_cores);
        const long long borrowed_bytes = borrowed_rows * args.down_row_bytes;
        handoff.num_pairs = num_pairs;
        handoff.first_down_row = borrowed_rows;
        handoff.borrowed_pitch = ceil_div(borrowed_bytes, 16) * 16;
        handoff.layer_link_bytes += num_on_cores * borrowed_bytes;
        handoff.layer_core_bytes = num_on_cores * (args.expert_bytes - borrowed_bytes);

        job.kind = JOB_EXPERTS;
        job.num_tokens = num_tokens;
        job.num_pairs = num_pairs;
        job.has_biases = has_biases;
        job.first_down_row = borrowed_rows;
        job.is_untimed = awaits_reads;
        job.gate_function = args.gate_function;
        job.gate_limit = args.gate_limit;
        job.matrices[MATRIX_GATE] = {nullptr, args.types[MATRIX_GATE], n_ff, n_embd};
        job.matrices[MATRIX_UP] = {nullptr, args.types[MATRIX_UP], n_ff, n_embd};
        job.matrices[MATRIX_DOWN] = {nullptr, args.types[MATRIX_DOWN], n_embd, n_ff};
    }
    if (has_biases) {
        __syncthreads();  // The notes have all pairs now.
        write_biases(args, topk_ids, num_pairs, inputs + num_tokens * n_embd);
    }
    post_job(args.link);
}
