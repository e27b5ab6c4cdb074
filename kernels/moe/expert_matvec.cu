// matvec.cuh for one row's picks: gate and up with their activation, or else down.
//
// A block takes consecutive rows (x) of one pick (y). If that expert has only just got its slot, the block first brings
// its own rows from the host. So all misses load at once, and hits compute meanwhile.
#include "moe/experts.cuh"
#include "gemm/matvec.cuh"

struct Args {
    ExpertTable table;
    ExpertMatrix matrices[2];  // gate and up if GATED, else down alone
    const int* topk_ids;       // [rank]
    const float* x;            // [COLUMNS] if GATED, else [rank][COLUMNS]
    float* out;                // [rank][matrix row]
    u8 ranks[32];              // [blockIdx.y]: which of the top-k experts to run
};

template <class Q>
__forceinline__ Matrix own_rows(const Args& a, int which, int expert, int first, int last) {
    constexpr int ROW_BYTES = bytes_of<Q>(COLUMNS);
    const ExpertLocation& place = a.table.locations[expert];
    const int part = GATED ? which : 2;
    Matrix m = matrix_of(a.matrices[which], expert, matrix_data(a.table, place, part) + first * ROW_BYTES);
    if (place.missed) fetch_bytes(a.table, place, part, first * ROW_BYTES, last * ROW_BYTES);
    m.rows = last - first, m.bias = m.bias ? m.bias + first : nullptr;
    return m;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) expert_matvec(const __grid_constant__ Args a) {
    if (GATED) await_previous_kernel();  // down follows it, and so may read picks and places at once
    const int rank = a.ranks[blockIdx.y], expert = a.topk_ids[rank], rows = a.matrices[0].rows;
    const int first = rows * blockIdx.x / gridDim.x, last = rows * (blockIdx.x + 1) / gridDim.x;
    Matvec own = {};
    own.matrices[0] = own_rows<A>(a, 0, expert, first, last);
    if (GATED) own.matrices[1] = own_rows<B>(a, 1, expert, first, last);
    own.x = a.x + (GATED ? 0 : rank * COLUMNS), own.out = a.out + rank * rows + first;
    __syncthreads();
    run_matvec(own, 0, 1);
}
