// Applies a matvec's epilogue to the results that split_matvec.cu has stored. A thread takes a pair
// of rows.
//
// Parameters: those of matvec_epilogue.cuh.
#include "gemm/matvec_epilogue.cuh"

struct Args {
    Matvec matvec;
    const float* results;  // Each matrix's start at its `out_offset`.
};

extern "C" __global__ void __launch_bounds__(THREADS)
    finish_matvec(const __grid_constant__ Args args) {
    const Matvec& matvec = args.matvec;
    const int index = blockIdx.x * THREADS + threadIdx.x;
    await_previous_kernel();
    allow_next_kernel();
    if (index >= RowPair::count(matvec)) {
        return;
    }

    const RowPair pair(matvec, index);
    float2 result;
    result.x = args.results[matvec.matrices[pair.matrix[0]].out_offset + pair.row[0]];
    result.y = args.results[matvec.matrices[pair.matrix[1]].out_offset + pair.row[1]];
    float2 cos_sin = make_float2(0.f, 0.f);
    int kv_slot = 0;
    if (EPILOGUE == ROPE) {
        cos_sin = matvec.rope.cos_sin[index % (HEAD_DIM / 2)];
        kv_slot = *matvec.rope.slot_mapping;
    }
    write_pair(matvec, pair, result, cos_sin, kv_slot);
}
