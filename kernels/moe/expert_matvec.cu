// Runs a few tokens' experts, all of which are in VRAM. A block takes consecutive rows (x) for one
// rank (y) of one token (z).
//
// Parameters: those of matvec.cuh.
#include "moe/expert_matvec.cuh"

struct Args {
    ExpertMatvec experts;
    int first_expert;  // Only the experts from this one to before `end_expert` run.
    int end_expert;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    expert_matvec(const __grid_constant__ Args args) {
    // The launch for down follows that for gate and up, which has waited here. So it may read the
    // top-k ids and the locations at once.
    if (GATED) {
        await_previous_kernel();
    }
    const ExpertMatvec& experts = args.experts;
    const int pair = blockIdx.z * experts.top_k + blockIdx.y;
    const int expert = experts.topk_ids[pair];
    if (expert < args.first_expert || expert >= args.end_expert) {
        await_previous_kernel();
        return;
    }
    const u8* slot = slot_data(experts.table, experts.table.locations[expert]);
    run_pair(experts, pair, slot, block_rows(experts.matrices[0].rows));
}
