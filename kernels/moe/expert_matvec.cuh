// Runs matvec.cuh on some rows of one expert, for one token: gate and up with their activation if
// GATED, or else down. A *pair* is a token with one of its experts, numbered token * top_k + rank.
#pragma once
#include "gemm/matvec.cuh"
#include "moe/experts.cuh"

struct ExpertMatvec {
    ExpertTable table;
    ExpertMatrix matrices[2];  // gate and up if GATED, else down alone
    const int* topk_ids;       // [pair]
    const float* x;            // [token][COLUMNS] if GATED, else [pair][COLUMNS]
    float* out;                // [pair][matrix row]
    int top_k;
    int padding;
};

// Returns this block's part of the first `rows` rows.
__forceinline__ RowRange block_rows(int rows) {
    return RowRange{0, rows}.part(blockIdx.x, gridDim.x);
}

// Computes a pair's rows. `slot` has the expert in a slot's layout, in VRAM or in pinned RAM.
__forceinline__ void run_pair(const ExpertMatvec& args, int pair, const u8* slot, RowRange rows) {
    const int expert = args.topk_ids[pair];
    const int* offsets = args.table.locations[expert].offsets;
    const auto matrix_rows = [&](int index, int which, int row_bytes) {
        const Matrix whole = matrix_of(args.matrices[index], expert, slot + offsets[which]);
        Matrix part = rows_of(whole, rows, row_bytes);
        part.out_offset = 0;
        return part;
    };

    Matvec matvec = {};
    matvec.matrices[0] = matrix_rows(0, GATED ? MATRIX_GATE : MATRIX_DOWN, bytes_of<A>(COLUMNS));
    if (GATED) {
        matvec.matrices[1] = matrix_rows(1, MATRIX_UP, bytes_of<B>(COLUMNS));
    }
    matvec.x = args.x + (GATED ? pair / args.top_k : pair) * COLUMNS;
    matvec.out = args.out + pair * args.matrices[0].rows + rows.begin;
    run_matvec(matvec, 0, 1);
}
