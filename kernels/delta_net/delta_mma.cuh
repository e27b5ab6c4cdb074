// Matrix products on tensor cores that are almost as exact as floats, for the chunked form. Each
// operand is the sum of a HIGH and a LOW FP16 part.
#pragma once
#include "delta_net/delta_pass.cuh"

// A row's q and k in shared memory. The padding spreads the rows over the banks.
struct PaddedQK : NormedQK {
    uint4 padding;
};

// Starts the block's copy of BYTES bytes from each of CHUNK rows, which lie `pitch` bytes apart.
// Rows outside `begin` to `end` become zeros.
template <int BYTES, class Row>
__forceinline__ void copy_chunk_rows(Row (&to)[CHUNK], const void* row_0, int pitch, int first_row,
                                     int begin, int end) {
    constexpr int ROW_COPIES = BYTES / 16;
    #pragma unroll 8
    for (int base = 0; base < CHUNK * ROW_COPIES; base += THREADS) {
        const u32 index = base + threadIdx.x;
        const int row_in_chunk = index / ROW_COPIES;
        const int byte = index % ROW_COPIES * 16;
        const int row = first_row + row_in_chunk;
        const bool valid = row >= begin && row < end;
        if (CHUNK * ROW_COPIES % THREADS == 0 || row_in_chunk < CHUNK) {
            u8* target = (u8*)&to[row_in_chunk] + byte;
            const size_t offset = valid ? (size_t)row * pitch + byte : 0;
            cp_async(target, (const u8*)row_0 + offset, valid);
        }
    }
}

// A warp's 16 rows of floats, as `mma` lays them out.
template <int COLUMNS>
struct Accumulators {
    float cells[COLUMNS / 8][4];

    // Calls `visit(cell, row, column)` for each of this lane's cells.
    template <class Visit>
    __forceinline__ void for_each(Visit visit) {
        #pragma unroll
        for (int n = 0; n < COLUMNS / 8; n++) {
            #pragma unroll
            for (int c = 0; c < 4; c++) {
                const int row = threadIdx.x % WARP_SIZE / 4 + c / 2 * 8;
                const int column = 8 * n + threadIdx.x % 4 * 2 + c % 2;
                visit(cells[n][c], row, column);
            }
        }
    }
};

// A warp's 16 rows as the left operand of a product. Each has a scale of its own, so that no size
// overflows FP16.
template <int DEPTH>
struct LeftOperand {
    static constexpr float SCALED_MAX = 16384.f;  // what a row's largest magnitude becomes
    u32 parts[2][DEPTH / 16][4];                  // [HIGH or LOW], as `mma` takes them
    float scales[2];                              // of the lane's two rows

    // Loads it from shared memory. `high` points to row 0's HIGH parts, which its LOW parts follow.
    // Rows lie `pitch` bytes apart.
    __forceinline__ LeftOperand(const u16* high, int pitch) : scales{1.f, 1.f} {
        const u16* source =
            high + threadIdx.x % 16 * (pitch / 2) + threadIdx.x % WARP_SIZE / 16 * 8;
        #pragma unroll
        for (int part = HIGH; part <= LOW; part++) {
            #pragma unroll
            for (int k = 0; k < DEPTH / 16; k++) {
                ldmatrix<false>(parts[part][k], source + part * DEPTH + 16 * k);
            }
        }
    }

    // Makes it from the results of an earlier product, without leaving the registers.
    __forceinline__ LeftOperand(const Accumulators<DEPTH>& source) {
        #pragma unroll
        for (int h = 0; h < 2; h++) {
            float abs_max = 1e-30f;
            #pragma unroll
            for (int n = 0; n < DEPTH / 8; n++) {
                const float* pair = source.cells[n] + 2 * h;
                abs_max = fmaxf(abs_max, fmaxf(fabsf(pair[0]), fabsf(pair[1])));
            }
            scales[h] = warp_max<4>(abs_max) * (1.f / SCALED_MAX);
            const float inv_scale = __fdividef(1.f, scales[h]);
            #pragma unroll
            for (int n = 0; n < DEPTH / 8; n++) {
                const float x = source.cells[n][2 * h] * inv_scale;
                const float y = source.cells[n][2 * h + 1] * inv_scale;
                const int fragment = n % 2 * 2 + h;
                split_pair(x, y, parts[HIGH][n / 2][fragment], parts[LOW][n / 2][fragment]);
            }
        }
    }

    // Adds its product with a matrix in shared memory to `out`. That matrix is [DEPTH][COLUMNS] if
    // DEPTH_MAJOR, and else [COLUMNS][DEPTH]. `high` and `pitch` are as for the constructor.
    template <bool DEPTH_MAJOR, int COLUMNS>
    __forceinline__ void multiply(Accumulators<COLUMNS>& out, const u16* high, int pitch) const {
        const int lane = threadIdx.x % WARP_SIZE;
        const int stride = pitch / 2;  // in values
        const u16* source = high;
        if (DEPTH_MAJOR) {
            source += lane % 16 * stride + lane / 16 * 8;
        } else {
            source += (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8;
        }

        float product[COLUMNS / 8][4] = {};
        #pragma unroll
        for (int k = 0; k < DEPTH / 16; k++) {
            u32 right[2][COLUMNS / 16][4];
            #pragma unroll
            for (int part = HIGH; part <= LOW; part++) {
                #pragma unroll
                for (int n = 0; n < COLUMNS / 16; n++) {
                    const int offset = DEPTH_MAJOR ? part * COLUMNS + 16 * (k * stride + n)
                                                   : part * DEPTH + 16 * (n * stride + k);
                    ldmatrix<DEPTH_MAJOR>(right[part][n], source + offset);
                }
            }
            // The terms are LOW * HIGH, HIGH * LOW and HIGH * HIGH. The fourth is negligible.
            #pragma unroll
            for (int term = 0; term < 3; term++) {
                #pragma unroll
                for (int n = 0; n < COLUMNS / 8; n++) {
                    const u32* a = parts[term == 0 ? LOW : HIGH][k];
                    const u32* b = right[term == 1 ? LOW : HIGH][n / 2] + n % 2 * 2;
                    mma(product[n], a[0], a[1], a[2], a[3], b[0], b[1]);
                }
            }
        }
        #pragma unroll
        for (int n = 0; n < COLUMNS / 8; n++) {
            #pragma unroll
            for (int c = 0; c < 4; c++) {
                out.cells[n][c] += scales[c / 2] * product[n][c];
            }
        }
    }
};
