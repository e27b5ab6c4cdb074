// Gated DeltaNet's sizes, and its states and records, which ntx_gds/backend/extra/delta.py lays out.
//
// Parameters of all its kernels: KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, CONV_KERNEL.
#pragma once
#include "common.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int FIRST_VALUE = 2 * KEY_HEADS * KEY_DIM, VALUES = VALUE_HEADS * VALUE_DIM, CHANNELS = FIRST_VALUE + VALUES;

struct RecurrentState {
    float recent[CONV_KERNEL - 1][CHANNELS];
    float memory[VALUE_HEADS][KEY_DIM][VALUE_DIM];
};

struct Addition {
    float key[KEY_DIM], correction[VALUE_DIM], log;
};

struct NodeRecord {  // aligned to 4 bytes only
    float input[CHANNELS];
    Addition heads[VALUE_HEADS];
};

__forceinline__ void load_unaligned(float* to, const float* from) {
    UNROLL for (int i = 0; i < 4; i++) to[i] = from[i];
}

// Moves four channels of `recent` on by so many inputs. load(to, i) fetches those channels of input i.
template <class F>
__forceinline__ void shift_recent(RecurrentState& state, int channel, int inputs, bool fresh, F load) {
    float v[CONV_KERNEL - 1][4] = {};
    UNROLL for (int i = 0; i < CONV_KERNEL - 1; i++) {
        if (i + inputs >= CONV_KERNEL - 1) load(v[i], i + inputs - (CONV_KERNEL - 1));
        else if (!fresh) load_float4(v[i], state.recent[i + inputs] + channel);
    }
    UNROLL for (int i = 0; i < CONV_KERNEL - 1; i++) store_float4(state.recent[i] + channel, v[i]);
}
