// Posts the last rows of up to three matrices to the cores, with their input. It runs as one block.
#include "cores/handoff.cuh"

struct Args {
    CoreLink link;
    const u8* host_rows[3];    // as the cores address them
    const float* x;            // [columns]
    const float* norm_weight;  // [columns], or null
    int types[3];
    int rows[3];
    int columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) post_rows(const __grid_constant__ Args args) {
    await_previous_kernel();
    allow_next_kernel();
    if (args.link.handoff->is_late) {
        return;
    }

    Job& job = args.link.mailbox->job;
    if (threadIdx.x == 0) {
        job.kind = JOB_MATRICES;
        job.is_untimed = false;
        job.num_tokens = 1;
        job.num_pairs = 0;
        #pragma unroll
        for (int i = 0; i < 3; i++) {
            job.matrices[i] = {args.host_rows[i], args.types[i], args.rows[i], args.columns};
        }
    }

    // As in matvec.cuh, the norm's weight comes before quantising, and its 1 / RMS after the sum.
    for (int column = 4 * threadIdx.x; column < args.columns; column += 4 * THREADS) {
        float values[4];
        load_float4(values, args.x + column);
        if (args.norm_weight) {
            float weights[4];
            load_float4(weights, args.norm_weight + column);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] = rounded_mul(values[i], weights[i]);
            }
        }
        store_float4(job_inputs(args.link) + column, values);
    }
    post_job(args.link);
}
