// The history of an n-gram embedding's convolution. A thread takes four channels.
//
// Parameters: CHANNELS, HISTORY.
#pragma once
#include "common.cuh"

constexpr int VECTORS = CHANNELS / 4;

struct Input {
    float4 vectors[VECTORS];
};

// A sequence's last inputs, the oldest first. Those before position 0 are never used.
struct History {
    Input inputs[HISTORY];
};

// Shifts `count` inputs, from `input(0)` on, into a history. A `fresh` one counts as zeros.
template <class GetInput>
__forceinline__ void push_inputs(History& history, int vector, bool fresh, int count,
                                 GetInput input) {
    float4 kept[HISTORY];
    #pragma unroll
    for (int i = 0; i < HISTORY; i++) {
        const int source = i + count;
        if (source >= HISTORY) {
            kept[i] = input(source - HISTORY).vectors[vector];
        } else if (fresh) {
            kept[i] = make_float4(0.f, 0.f, 0.f, 0.f);
        } else {
            kept[i] = history.inputs[source].vectors[vector];
        }
    }
    #pragma unroll
    for (int i = 0; i < HISTORY; i++) {
        history.inputs[i].vectors[vector] = kept[i];
    }
}
