// GemmResults on tensor cores that are almost as exact as floats: each side is the sum of a high and a low half.
#pragma once
#include "delta_net/delta_pass.cuh"

// In shared memory. The padding spreads rows over banks.
struct PaddedDirections : NormedQK {
    uint4 padding;
};

// The block copies the same part of CHUNK rows, or zeros for those outside begin .. end.
template <int BYTES, class T>
__forceinline__ void stage_rows(T (&to)[CHUNK], const void* row_0, int pitch, int first, int begin, int end) {
    constexpr int PIECES = BYTES / 16;
    _Pragma("unroll 8") for (int base = 0; base < CHUNK * PIECES; base += THREADS) {
        const u32 at = base + threadIdx.x;
        const int local = at / PIECES, byte = at % PIECES * 16, row = first + local;
        const bool valid = row >= begin && row < end;
        if (CHUNK * PIECES % THREADS == 0 || local < CHUNK)
            cp_async((u8*)&to[local] + byte, (const u8*)row_0 + (valid ? (size_t)row * pitch + byte : 0), valid);
    }
}

// A warp's 16 rows of floats, as `mma` leaves them.
template <int COLUMNS>
struct Sums {
    float cells[COLUMNS / 8][4];

    // Calls f(cell, row, column) for this lane's cells.
    template <class F>
    __forceinline__ void each(F f) {
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) UNROLL for (int c = 0; c < 4; c++)
            f(cells[n][c], threadIdx.x % 32 / 4 + c / 2 * 8, 8 * n + threadIdx.x % 4 * 2 + c % 2);
    }
};

// The left side of a product: 16 rows, each with a scale of its own so that no size overflows.
template <int DEPTH>
struct Operand {
    u32 parts[2][DEPTH / 16][4];
    float scales[2];

    // From shared memory. `high` is row 0's high halves, which its low halves follow.
    __forceinline__ Operand(const u16* high, int pitch) : scales{1.f, 1.f} {
        const u16* own = high + threadIdx.x % 16 * (pitch / 2) + threadIdx.x % 32 / 16 * 8;
        UNROLL for (int h = 0; h < 2; h++) UNROLL for (int k = 0; k < DEPTH / 16; k++)
            ldmatrix<false>(parts[h][k], own + h * DEPTH + 16 * k);
    }

    __forceinline__ Operand(const Sums<DEPTH>& from) {
        UNROLL for (int r = 0; r < 2; r++) {
            float top = 1e-30f;
            UNROLL for (int n = 0; n < DEPTH / 8; n++)
                top = fmaxf(top, fmaxf(fabsf(from.cells[n][2 * r]), fabsf(from.cells[n][2 * r + 1])));
            scales[r] = warp_max<4>(top) * (1.f / 16384.f);
            const float inverse = __fdividef(1.f, scales[r]);
            UNROLL for (int n = 0; n < DEPTH / 8; n++)
                split_pair(from.cells[n][2 * r] * inverse, from.cells[n][2 * r + 1] * inverse,
                           parts[HIGH][n / 2][n % 2 * 2 + r], parts[LOW][n / 2][n % 2 * 2 + r]);
        }
    }

    // Adds its product with a matrix in shared memory, which is [DEPTH][COLUMNS] if BY_DEPTH, else [COLUMNS][DEPTH].
    template <bool BY_DEPTH, int COLUMNS>
    __forceinline__ void multiply(Sums<COLUMNS>& sums, const u16* high, int pitch) const {
        const int lane = threadIdx.x % 32, line = pitch / 2;
        const u16* own = high + (BY_DEPTH ? lane % 16 * line + lane / 16 * 8
                                          : (lane % 8 + lane / 16 * 8) * line + lane / 8 % 2 * 8);
        float cells[COLUMNS / 8][4] = {};
        UNROLL for (int k = 0; k < DEPTH / 16; k++) {
            u32 b[2][COLUMNS / 16][4];
            UNROLL for (int h = 0; h < 2; h++) UNROLL for (int n = 0; n < COLUMNS / 16; n++)
                ldmatrix<BY_DEPTH>(b[h][n], own + (BY_DEPTH ? h * COLUMNS + 16 * (k * line + n)
                                                                 : h * DEPTH + 16 * (n * line + k)));
            UNROLL for (int term = 0; term < 3; term++) UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
                const u32 *x = parts[term == 0 ? LOW : HIGH][k], *y = b[term == 1 ? LOW : HIGH][n / 2] + n % 2 * 2;
                mma(cells[n], x[0], x[1], x[2], x[3], y[0], y[1]);
            }
        }
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) UNROLL for (int c = 0; c < 4; c++)
            sums.cells[n][c] += scales[c / 2] * cells[n][c];
    }
};
