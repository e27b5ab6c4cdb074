// Runs matvec.cuh on the first rows of up to three matrices, whose last rows post_rows.cu has given
// to the cores. Then the first blocks wait for those, and each collects a part of them.
//
// It stores every row's result, and finish_matvec.cu applies the real epilogue.
//
// Parameters: those of matvec.cuh, with the STORE epilogue.
#include "cores/handoff.cuh"
#include "gemm/matvec.cuh"

struct Args {
    CoreLink link;
    Matvec matvec;  // Its matrices have all their rows, but data only for the first ones.
    const u8* mapped_rows[3];  // the cores' rows, as the GPU addresses them
    int core_rows[3];
};

// Every waiting block polls across PCIe, beside the weights.
constexpr int MAX_COLLECTORS = 32;

// Returns the cores' rows of a matrix as a matrix of their own.
__forceinline__ Matrix core_matrix(const Args& args, int which) {
    const Matrix& whole = args.matvec.matrices[which];
    Matrix matrix = rows_of(whole, {whole.rows - args.core_rows[which], whole.rows}, 0);
    matrix.data = args.mapped_rows[which];
    return matrix;
}

// Turns this block's part of the cores' dot products into results.
__forceinline__ void collect(const Args& args, const float* dots, float inv_rms, int num_blocks) {
    const int second_start = args.core_rows[0];
    const int third_start = second_start + args.core_rows[1];
    const RowRange all = {0, third_start + args.core_rows[2]};
    const RowRange own = all.part(blockIdx.x, num_blocks);
    const auto store = [&](int i, float dot) {
        const int index = own.begin + i;
        const int which = (index >= second_start) + (index >= third_start);
        const int row =
            index - (which > 0 ? args.core_rows[0] : 0) - (which > 1 ? args.core_rows[1] : 0);
        const Matrix matrix = core_matrix(args, which);
        args.matvec.out[matrix.out_offset + row] =
            scale_and_bias(matrix, rounded_mul(dot, inv_rms), row);
    };
    read_results(own.size(), [&](int i) { return dots + own.begin + i; }, store);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    split_matvec(const __grid_constant__ Args args) {
    static_assert(EPILOGUE == STORE);
    Matvec matvec = args.matvec;
    #pragma unroll
    for (int which = 0; which < 3; which++) {
        matvec.matrices[which].rows -= args.core_rows[which];
    }
    const float inv_rms = run_matvec(matvec, blockIdx.x, gridDim.x);

    const int num_collectors = min(MAX_COLLECTORS, gridDim.x);
    if (blockIdx.x >= num_collectors) {
        return;
    }
    const float* dots = await_results(args.link, &args.link.mailbox->done);
    if (dots) {
        collect(args, dots, inv_rms, num_collectors);
        return;
    }

    // The cores are late, so the block takes the same part of their rows straight from RAM.
    const int row_bytes[3] = {bytes_of<A>(COLUMNS), bytes_of<B>(COLUMNS), bytes_of<C>(COLUMNS)};
    const RowRange all = {0, args.core_rows[0] + args.core_rows[1] + args.core_rows[2]};
    const RowRange own = all.part(blockIdx.x, num_collectors);
    int start = 0;
    #pragma unroll
    for (int which = 0; which < 3; which++) {
        const int rows = args.core_rows[which];
        const int begin = min(max(own.begin - start, 0), rows);
        const int end = min(max(own.end - start, 0), rows);
        matvec.matrices[which] = rows_of(core_matrix(args, which), {begin, end}, row_bytes[which]);
        start += rows;
    }
    run_matvec(matvec, 0, 1);
}
