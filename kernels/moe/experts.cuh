// Where one layer's experts are. ntx_gds/backend/extra/experts.py describes the fields.
#pragma once
#include "gemm/linear.cuh"

struct ExpertLocation {
    int slot;        // in VRAM, or -1
    int missed;      // whether its bytes have yet to be copied to that slot
    int host_slot;   // in pinned RAM
    int offsets[3];  // of gate, up and down within a slot, in bytes
};

struct ExpertTable {
    ExpertLocation* locations;  // [expert]
    u8* slots;                  // [slot][slot_bytes], in VRAM
    const u8* host_slots;       // [host slot][slot_bytes], in pinned RAM
    long long slot_bytes;
};

__forceinline__ u8* matrix_data(const ExpertTable& t, const ExpertLocation& p, int part) {
    return t.slots + p.slot * t.slot_bytes + p.offsets[part];
}

// Bytes begin to end of a matrix, from its host slot to its slot, by the whole block. Neighbouring blocks may both
// write the 16 bytes at their border. Warps take whole lines, as the link is slow for parts of them.
__forceinline__ void fetch_bytes(const ExpertTable& t, const ExpertLocation& p, int part, int begin, int end) {
    constexpr int BATCH = 4;  // loads in flight
    const uint4* from = (const uint4*)(t.host_slots + p.host_slot * t.slot_bytes);
    uint4* to = (uint4*)(t.slots + p.slot * t.slot_bytes);
    const int first = (p.offsets[part] + begin) / 16, last = ceil_div(p.offsets[part] + end, 16);
    for (int base = first / 32 * 32 + threadIdx.x; base < last; base += BATCH * THREADS) {
        uint4 v[BATCH];
        const auto inside = [&](int i) { return base + i * THREADS >= first && base + i * THREADS < last; };
        UNROLL for (int i = 0; i < BATCH; i++)
            if (inside(i)) v[i] = from[base + i * THREADS];
        UNROLL for (int i = 0; i < BATCH; i++)
            if (inside(i)) to[base + i * THREADS] = v[i];
    }
}

// What all experts have of one matrix.
struct ExpertMatrix {
    const float* bias;   // [expert][rows], or null
    const float* scale;  // [expert], or one for all experts, or null
    int rows;
    int scale_stride;    // 1 if each expert has its own scale, else 0
};

__forceinline__ Matrix matrix_of(const ExpertMatrix& m, int expert, const u8* data) {
    return {data, m.bias ? m.bias + expert * m.rows : nullptr, m.scale ? m.scale + expert * m.scale_stride : nullptr, m.rows, 0};
}
