// matvec.cuh, with all blocks on the same matrices.
#include "gemm/matvec.cuh"

struct Args {
    Matvec matvec;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) matvec(const __grid_constant__ Args a) {
    run_matvec(a.matvec, blockIdx.x, gridDim.x);
}
