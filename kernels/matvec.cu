// matvec.cuh, with all blocks on the same matrices.
#include "matvec.cuh"

using Args = Matvec;

extern "C" __global__ void __launch_bounds__(THREADS, 2) matvec(const __grid_constant__ Args a) {
    multiply(a, blockIdx.x, gridDim.x);
}
