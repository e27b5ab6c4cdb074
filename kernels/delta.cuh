// Gated DeltaNet's sizes, and its states and records, which ntx_gds/backend/extra/delta.py lays out.
//
// Parameters of all its kernels: KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS.
#pragma once
#include "common.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int FIRST_VALUE = 2 * KEY_HEADS * KEY_SIZE, VALUES = HEADS * VALUE_SIZE, CHANNELS = FIRST_VALUE + VALUES;

struct State {
    float recent[TAPS - 1][CHANNELS];
    float memory[HEADS][KEY_SIZE][VALUE_SIZE];
};

struct Addition {
    float key[KEY_SIZE], correction[VALUE_SIZE], log;
};

struct Record {  // aligned to 4 bytes only
    float input[CHANNELS];
    Addition heads[HEADS];
};

__forceinline__ void load_unaligned(float* to, const float* from) {
    UNROLL for (int i = 0; i < 4; i++) to[i] = from[i];
}

// Moves four channels of `recent` on by so many inputs. load(to, i) fetches those channels of input i.
template <class F>
__forceinline__ void shift_recent(State& state, int channel, int inputs, bool fresh, F load) {
    float v[TAPS - 1][4] = {};
    UNROLL for (int i = 0; i < TAPS - 1; i++) {
        if (i + inputs >= TAPS - 1) load(v[i], i + inputs - (TAPS - 1));
        else if (!fresh) load_four(v[i], state.recent[i + inputs] + channel);
    }
    UNROLL for (int i = 0; i < TAPS - 1; i++) store_four(state.recent[i] + channel, v[i]);
}
