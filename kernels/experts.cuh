// Where one layer's experts are. ntx_gds/backend/extra/experts.py describes the fields.
#pragma once
#include "linear.cuh"

struct Place {
    int slot, missed, home;
    int offsets[3];  // of gate, up and down, in a slot
};

struct Shelf {
    Place* places;
    u8* slots;
    const u8* homes;  // in the host's memory
    long long slot_bytes;

    __forceinline__ u8* matrix(const Place& p, int part) const { return slots + p.slot * slot_bytes + p.offsets[part]; }

    // Bytes begin to end of a matrix, from its home to its slot, by the whole block. Neighbouring blocks may both
    // write the 16 bytes at their border. Warps take whole lines, as the link is slow for parts of them.
    __forceinline__ void fetch(const Place& p, int part, int begin, int end) const {
        constexpr int BATCH = 4;  // loads in flight
        const uint4* from = (const uint4*)(homes + p.home * slot_bytes);
        uint4* to = (uint4*)(slots + p.slot * slot_bytes);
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
};

// What all experts have of one matrix.
struct Stacked {
    const float* bias;   // [expert][row], or null
    const float* scale;  // or null
    int rows, scale_step;

    __forceinline__ Matrix of(int expert, const u8* data) const {
        return {data, bias ? bias + expert * rows : nullptr, scale ? scale + expert * scale_step : nullptr, rows, 0};
    }
};
