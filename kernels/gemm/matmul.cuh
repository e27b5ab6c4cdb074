// A few tokens times a matrix on tensor cores, decoding the weights in registers.
//
// A block takes BLOCK_TOKENS tokens, 16 * WARP_TILES rows for each warp and one slice of the columns (z),
// and stages both operands 256 columns at a time. A sum does not care about the order of its terms, so
// lane t of a quad feeds the tensor core a whole run, the t-th of four, on both sides.
//
// Parameters: formats A, B, C; COLUMNS, BLOCK_TOKENS, WARP_TILES, STAGES.
#pragma once
#include "gemm/linear.cuh"
#include "quant.cuh"

constexpr int WARP_ROWS = 16 * WARP_TILES, BLOCK_ROWS = THREADS / 32 * WARP_ROWS;
constexpr int STEP_VALUES = 256, STEPS = ceil_div(COLUMNS, STEP_VALUES);

template <class Q> constexpr int STEP_BYTES = bytes_of<Q>(STEP_VALUES);
template <class Q> constexpr bool ALIGNED = STEP_BYTES<Q> % 16 == 0 && bytes_of<Q>(COLUMNS) % 16 == 0;
template <class Q> constexpr int CHUNKS = ceil_div(STEP_BYTES<Q>, 16) + !ALIGNED<Q>;
template <class Q> constexpr int PITCH = CHUNKS<Q> | 1;  // odd, to spread rows over banks

struct Stage {
    uint4 weights[BLOCK_ROWS * const_max(PITCH<A>, const_max(PITCH<B>, PITCH<C>))];
    uint4 x[BLOCK_TOKENS][32 + 4];  // each 128 values as [quarter of a run][run], so that a quad reads 64 bytes in a row
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

template <class Q>
struct Rows {
    const u8* data;  // the matrix
    int first, last;

    __forceinline__ const u8* source(int row, int step) const {
        return data + (size_t)min(first + row, last) * bytes_of<Q>(COLUMNS) + step * STEP_BYTES<Q>;
    }

    __forceinline__ int skew(int row, int step) const { return ALIGNED<Q> ? 0 : (int)((size_t)source(row, step) & 15); }

    __forceinline__ void stage(Stage& to, int step) const {
        const bool short_step = COLUMNS % STEP_VALUES && step == STEPS - 1;
        const int bytes = short_step ? bytes_of<Q>(COLUMNS % STEP_VALUES) : STEP_BYTES<Q>;
        UNROLL for (int base = 0; base < BLOCK_ROWS * CHUNKS<Q>; base += THREADS) {
            const u32 at = base + threadIdx.x;
            const int row = at / CHUNKS<Q>, chunk = at % CHUNKS<Q>;
            if (row < BLOCK_ROWS && 16 * chunk < skew(row, step) + bytes)
                cp_async(to.weights + row * PITCH<Q> + chunk, source(row, step) - skew(row, step) + 16 * chunk);
        }
    }

    __forceinline__ void decode(u32 (&pairs)[16], const Stage& from, int row, int step, int run) const {
        dequantize_run_f16<Q>(pairs, (const u8*)(from.weights + row * PITCH<Q>) + skew(row, step), run);
        if (COLUMNS % STEP_VALUES && step * STEP_VALUES + 32 * run >= COLUMNS) {
            UNROLL for (int i = 0; i < 16; i++) pairs[i] = 0;
        }
    }
};

template <class Source>
__forceinline__ void stage_tokens(const u8* x, Source source, Stage& to, int step) {
    UNROLL for (int base = 0; base < BLOCK_TOKENS * 32; base += THREADS) {
        const int local = (base + threadIdx.x) / 32, chunk = threadIdx.x % 32;
        const int token = source(local), column = step * STEP_VALUES + 8 * chunk;
        const bool valid = token >= 0 && column < COLUMNS;
        cp_async(&to.x[local][(chunk & 16) + chunk % 4 * 4 + chunk / 4 % 4],
                   x + (valid ? 2 * ((size_t)token * COLUMNS + column) : 0), valid);
    }
}

// x is halves [token][COLUMNS]. source(i) is the block's i-th token, or negative for none; store(i, row, sum) takes
// the results of all BLOCK_TOKENS.
template <class Q, class Source, class Store>
__forceinline__ void run_matmul(const Matrix& m, int first_row, const u8* x, Source source, Store store) {
    Stage* stages = (Stage*)dynamic_shared();
    const Rows<Q> rows{m.data, first_row, m.rows - 1};
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, own = threadIdx.x / 32 * WARP_ROWS + g;
    const int begin = STEPS * blockIdx.z / gridDim.z, end = STEPS * (blockIdx.z + 1) / gridDim.z;

    load_codebook<Q>();
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 1 && begin + i < end; i++) rows.stage(stages[i], begin + i);
    await_previous_kernel();
    allow_next_kernel();
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 1; i++) {
        if (begin + i < end) stage_tokens(x, source, stages[i], begin + i);
        cp_async_commit();
    }

    float sums[WARP_TILES][BLOCK_TOKENS / 8][4] = {};
    _Pragma("unroll 1") for (int step = begin; step < end; step++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();  // this step has arrived, and everyone has left the stage that is refilled next
        if (step + STAGES - 1 < end) {
            Stage& next = stages[(step - begin + STAGES - 1) % STAGES];
            rows.stage(next, step + STAGES - 1);
            stage_tokens(x, source, next, step + STAGES - 1);
        }
        cp_async_commit();
        const Stage& now = stages[(step - begin) % STAGES];
        UNROLL for (int side = 0; side < 2; side++) {
            u32 w[2 * WARP_TILES][16];
            UNROLL for (int i = 0; i < 2 * WARP_TILES; i++) rows.decode(w[i], now, own + 8 * i, step, 4 * side + t);
            UNROLL for (int j = 0; j < 4; j++) UNROLL for (int n = 0; n < BLOCK_TOKENS / 8; n++) {
                const uint4 v = now.x[8 * n + g][16 * side + 4 * j + t];
                UNROLL for (int i = 0; i < WARP_TILES; i++) {
                    const u32 *upper = w[2 * i] + 4 * j, *lower = w[2 * i + 1] + 4 * j;
                    mma(sums[i][n], upper[0], lower[0], upper[1], lower[1], v.x, v.y);
                    mma(sums[i][n], upper[2], lower[2], upper[3], lower[3], v.z, v.w);
                }
            }
        }
    }

    UNROLL for (int i = 0; i < WARP_TILES; i++) UNROLL for (int n = 0; n < BLOCK_TOKENS / 8; n++) UNROLL for (int c = 0; c < 4; c++) {
        const int row = first_row + own + 16 * i + c / 2 * 8;
        if (row < m.rows) store(8 * n + 2 * t + c % 2, row, sums[i][n][c]);
    }
}
