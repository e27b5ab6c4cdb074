// Ends a pass in which the cores took part. It reports the totals to the host, and lets the workers
// go to sleep. One thread does it all.
#include "cores/handoff.cuh"

struct Args {
    CoreLink link;
    HandoffTotals* host_totals;
    long long passes_begun;
};

// The host allocates the notes without knowing their fields.
static_assert(sizeof(Handoff) <= HANDOFF_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) end_pass(const __grid_constant__ Args args) {
    await_previous_kernel();
    allow_next_kernel();
    if (threadIdx.x != 0) {
        return;
    }
    Handoff& handoff = *args.link.handoff;
    handoff.totals.late_passes += handoff.is_late;
    handoff.is_late = 0;
    *args.host_totals = handoff.totals;
    release_to_host(&args.link.mailbox->passes_ended, args.passes_begun);
}
