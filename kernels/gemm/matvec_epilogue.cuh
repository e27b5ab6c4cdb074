// Describes a matvec's arguments, and what becomes of its results, two rows at a time.
//
// Parameters: EPILOGUE; for the GATE epilogue, GATE_FUNCTION and GATE_LIMIT_BITS;
// and for the ROPE epilogue, HEAD_DIM and ROPE_NEOX.
#pragma once
#include "attention/kv.cuh"
#include "gemm/linear.cuh"

// The values of EPILOGUE.
enum {
    STORE,      // Stores the results of all matrices.
    ADD,        // Adds one matrix's results to `out`.
    GATE,       // Stores the activation of two matrices, gate and up.
    ROPE,       // Rotates q and k, stores q, and writes k and v to the KV cache.
    STORE_ONE,  // Is like STORE, for just one matrix.
};

constexpr bool GATED = EPILOGUE == GATE;

struct Matvec {
    Matrix matrices[3];
    Rope rope;                 // only for the ROPE epilogue
    const float* x;            // [COLUMNS]
    const float* norm_weight;  // [COLUMNS], only if NORM
    float* out;
    float eps;
    int padding;
};

// The two rows that a warp works on together, which are those that the epilogue combines. Pairs are
// numbered through all the matrices. The last row of an odd number pairs with itself.
struct RowPair {
    int matrix[2];
    int row[2];

    __forceinline__ RowPair(const Matvec& args, int index) {
        if (GATED) {
            matrix[0] = 0;
            matrix[1] = 1;
            row[0] = index;
            row[1] = index;
            return;
        }
        const int second_start = pairs_in(args.matrices[0]);
        const int third_start = second_start + pairs_in(args.matrices[1]);
        // The index of the matrix is the number of starts that `index` has passed.
        const int which =
            EPILOGUE == STORE_ONE ? 0 : (index >= second_start) + (index >= third_start);
        matrix[0] = which;
        matrix[1] = which;
        int start = 0;
        if (index >= third_start) {
            start = third_start;
        } else if (index >= second_start) {
            start = second_start;
        }
        index -= start;
        if (EPILOGUE == ROPE && ROPE_NEOX) {
            constexpr int HALF_DIM = HEAD_DIM / 2;
            row[0] = index / HALF_DIM * HEAD_DIM + index % HALF_DIM;
            row[1] = row[0] + HALF_DIM;
        } else {
            row[0] = 2 * index;
            row[1] = min(row[0] + 1, args.matrices[which].rows - 1);
        }
    }

    static __forceinline__ int pairs_in(const Matrix& matrix) {
        return (matrix.rows + 1) / 2;
    }

    static __forceinline__ int count(const Matvec& args) {
        if (GATED) {
            return args.matrices[0].rows;
        }
        return pairs_in(args.matrices[0]) + pairs_in(args.matrices[1]) + pairs_in(args.matrices[2]);
    }
};

// Applies the epilogue to a pair's results, which have their scale and bias. One lane calls this.
__forceinline__ void write_pair(const Matvec& args, const RowPair& pair, float2 result,
                                float2 cos_sin, int kv_slot) {
    const int which = pair.matrix[0];
    const Matrix& matrix = args.matrices[which];

    if (GATED) {
        const float limit = float_of_bits(GATE_LIMIT_BITS);
        args.out[pair.row[0]] = gated_activation(result.x, result.y, GATE_FUNCTION, limit);
    } else if (EPILOGUE == ADD) {
        // Each result has one writer. The atomic only spares it the wait for a load.
        atomicAdd(args.out + pair.row[0], result.x);
        if (pair.row[1] != pair.row[0]) {
            atomicAdd(args.out + pair.row[1], result.y);
        }
    } else {
        if (EPILOGUE == ROPE && which < MATRIX_V) {
            result = rotate(result, cos_sin);
        }
        if (EPILOGUE == ROPE && which > MATRIX_Q) {
            const u32 entry_bytes = 2 * matrix.rows * sizeof(u16);  // a key and a value
            u16* entry = (u16*)entry_to_write(args.rope, kv_slot, entry_bytes);
            u16* cached = entry + (which - MATRIX_K) * matrix.rows;
            const u32 packed = pack_f16x2(clamp_to_f16(result.x), clamp_to_f16(result.y));
            cached[pair.row[0]] = packed;
            cached[pair.row[1]] = packed >> 16;
        } else {
            args.out[matrix.out_offset + pair.row[0]] = result.x;
            args.out[matrix.out_offset + pair.row[1]] = result.y;
        }
    }
}
