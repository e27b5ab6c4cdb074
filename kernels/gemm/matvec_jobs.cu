// Runs matvec.cuh for several matrices in one launch. Each job has an input, an output and a run of
// blocks of its own.
//
// Parameters: JOBS, and those of matvec.cuh.
#include "gemm/matvec.cuh"

struct Args {
    Matvec jobs[JOBS];
    long long end_blocks[JOBS];  // Each job's blocks follow those of the one before it.
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    matvec_jobs(const __grid_constant__ Args args) {
    int job = 0;
    while (blockIdx.x >= args.end_blocks[job]) {
        job++;
    }
    const int first_block = job ? args.end_blocks[job - 1] : 0;
    run_matvec(args.jobs[job], blockIdx.x - first_block, args.end_blocks[job] - first_block);
}
