// Runs matvec.cuh for one token's top-k experts: gate and up with their activation, or else down.
//
// A block takes consecutive rows (x) of one expert (y). If that expert has only just got its slot,
// the block first fetches its own rows from the host. So all misses load at once, and hits compute
// meanwhile.
//
// Parameters: those of matvec.cuh.
#include "gemm/matvec.cuh"
#include "moe/experts.cuh"

struct Args {
    ExpertTable table;
    ExpertMatrix matrices[2];  // gate and up if GATED, else down alone
    const int* topk_ids;       // [rank]
    const float* x;            // [COLUMNS] if GATED, else [rank][COLUMNS]
    float* out;                // [rank][matrix row]
    u8 ranks[32];              // [blockIdx.y]: which of the top-k experts to run
};

// Returns rows `begin` to `end` of `args.matrices[index]` as a matrix of their own. After a miss it
// fetches them, so a barrier must follow.
template <class Q>
__forceinline__ Matrix block_rows(const Args& args, int index, int expert, int begin, int end) {
    constexpr int ROW_BYTES = bytes_of<Q>(COLUMNS);
    const ExpertLocation& location = args.table.locations[expert];
    const int which = GATED ? index : MATRIX_DOWN;
    const u8* data = matrix_data(args.table, location, which) + begin * ROW_BYTES;
    Matrix matrix = matrix_of(args.matrices[index], expert, data);
    if (location.missed) {
        fetch_bytes(args.table, location, which, begin * ROW_BYTES, end * ROW_BYTES);
    }
    matrix.rows = end - begin;
    matrix.bias = matrix.bias ? matrix.bias + begin : nullptr;
    return matrix;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    expert_matvec(const __grid_constant__ Args args) {
    // The launch for down follows that for gate and up, which has waited here. So it may read the
    // top-k ids and the locations at once.
    if (GATED) {
        await_previous_kernel();
    }
    const int rank = args.ranks[blockIdx.y];
    const int expert = args.topk_ids[rank];
    const int rows = args.matrices[0].rows;
    const int begin = rows * blockIdx.x / gridDim.x;
    const int end = rows * (blockIdx.x + 1) / gridDim.x;

    Matvec matvec = {};
    matvec.matrices[0] = block_rows<A>(args, 0, expert, begin, end);
    if (GATED) {
        matvec.matrices[1] = block_rows<B>(args, 1, expert, begin, end);
    }
    matvec.x = args.x + (GATED ? 0 : rank * COLUMNS);
    matvec.out = args.out + rank * rows + begin;
    __syncthreads();
    run_matvec(matvec, 0, 1);
}
