// Runs matvec.cuh with all blocks sharing the rows of the same matrices.
#include "gemm/matvec.cuh"

struct Args {
    Matvec matvec;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) matvec(const __grid_constant__ Args args) {
    run_matvec(args.matvec, blockIdx.x, gridDim.x);
}
