// Describes where one layer's experts are, and copies them between pinned RAM and VRAM.
#pragma once
#include "gemm/linear.cuh"

// The order of an expert's matrices.
enum { MATRIX_GATE, MATRIX_UP, MATRIX_DOWN };

constexpr long long SLOT_ALIGNMENT = 4096;

// The values of `ExpertLocation::status`, which the latest pass through the layer has set. A
// negative one marks a miss that has a slot, and is being read from disk.
enum {
    CACHED,
    MISSED,    // It has a slot, to which its bytes have yet to be copied.
    ON_CORES,  // ON_CORES + i marks the i-th of the misses that the CPU's cores compute.
};

constexpr int reading_status(int ticket) {
    return -1 - ticket;
}

constexpr int ticket_of(int status) {
    return -1 - status;
}

struct ExpertLocation {
    int slot_start;  // of its slot in the VRAM pool, in units of SLOT_ALIGNMENT, or -1
    int status;
    int host_slot;   // in pinned RAM, or -1 if kernels can read no copy there
    int offsets[3];  // of gate, up and down within a slot, in bytes
};

struct ExpertTable {
    ExpertLocation* locations;  // [expert]
    u8* vram;                   // the start of the VRAM pool
    u8* host_slots;             // [host slot][slot_bytes], in pinned RAM
    long long slot_bytes;
};

// What all of a layer's experts have in common for one of their three matrices.
struct ExpertMatrix {
    const float* bias;   // [expert][rows], or null
    const float* scale;  // [expert], or one for all experts, or null
    int rows;
    int scale_stride;  // 1 if each expert has its own scale, else 0
};

__forceinline__ u8* slot_data(const ExpertTable& table, const ExpertLocation& location) {
    return table.vram + location.slot_start * SLOT_ALIGNMENT;
}

__forceinline__ u8* host_slot_data(const ExpertTable& table, const ExpertLocation& location) {
    return table.host_slots + location.host_slot * table.slot_bytes;
}

// Returns where matrix `which` of an expert starts in VRAM.
__forceinline__ u8* matrix_data(const ExpertTable& table, const ExpertLocation& location,
                                int which) {
    return slot_data(table, location) + location.offsets[which];
}

// Returns one expert's matrix, whose weights are at `data`.
__forceinline__ Matrix matrix_of(const ExpertMatrix& common, int expert, const u8* data) {
    const float* bias = common.bias ? common.bias + expert * common.rows : nullptr;
    const float* scale = common.scale ? common.scale + expert * common.scale_stride : nullptr;
    return {data, bias, scale, common.rows, 0};
}

// Copies bytes `begin` to `end` of a slot between pinned RAM and VRAM. The whole block calls this.
// Neighbouring blocks may both write the 16-byte chunk at their border.
__forceinline__ void copy_slot_bytes(const u8* from, u8* to, int begin, int end) {
    constexpr int LOADS_IN_FLIGHT = 4;
    const uint4* source = (const uint4*)from;
    uint4* target = (uint4*)to;
    const int begin_chunk = begin / 16;
    const int end_chunk = ceil_div(end, 16);

    // Warps take whole cache lines, because PCIe is slow for parts of them.
    const int start = begin_chunk / WARP_SIZE * WARP_SIZE + threadIdx.x;
    for (int first = start; first < end_chunk; first += LOADS_IN_FLIGHT * THREADS) {
        uint4 loaded[LOADS_IN_FLIGHT];
        const auto in_range = [&](int i) {
            return first + i * THREADS >= begin_chunk && first + i * THREADS < end_chunk;
        };
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (in_range(i)) {
                loaded[i] = source[first + i * THREADS];
            }
        }
        #pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (in_range(i)) {
                target[first + i * THREADS] = loaded[i];
            }
        }
    }
}
