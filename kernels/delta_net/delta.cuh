// The sizes of Gated DeltaNet, and the layout of its states and records. The host sizes them to
// match.
//
// Each value head has a state S of [KEY_DIM][VALUE_DIM]. A token does this to it:
//   S *= decay;  delta = beta * (v - k S);  S += k^T delta;  output = q S.
// The decay is one number, but in KDA (CHANNEL_DECAY) each row of S has its own.
//
// Parameters of all its kernels: KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, CONV_KERNEL, and the
// flags BY_KEY_HEAD, FUSED_QKVZ and CHANNEL_DECAY, which `DeltaNetDims` explains.
#pragma once
#include "common.cuh"

// The channels of the convolution are all heads of q, then of k, and then of v.
constexpr int FIRST_VALUE_CHANNEL = 2 * KEY_HEADS * KEY_DIM;
constexpr int VALUES = VALUE_HEADS * VALUE_DIM;
constexpr int CHANNELS = FIRST_VALUE_CHANNEL + VALUES;
constexpr int HEAD_DECAYS = CHANNEL_DECAY ? KEY_DIM : 1;
constexpr int GROUP_HEADS = VALUE_HEADS / KEY_HEADS;  // the value heads that a key head serves

// Returns the key head from which a value head takes its q and k.
__forceinline__ int key_head_of(int head) {
    return BY_KEY_HEAD ? head / GROUP_HEADS : head % KEY_HEADS;
}

// Returns value head i of those that a key head serves.
__forceinline__ int served_head(int key_head, int i) {
    return BY_KEY_HEAD ? key_head * GROUP_HEADS + i : i * KEY_HEADS + key_head;
}

// What a layer remembers of one sequence.
struct RecurrentState {
    float conv[CONV_KERNEL - 1][CHANNELS];  // the convolution's last inputs, oldest first
    float ssm[VALUE_HEADS][KEY_DIM][VALUE_DIM];
};

// What a node of a draft tree would add to one head's state.
struct HeadUpdate {
    float key[KEY_DIM];
    float delta[VALUE_DIM];
    float log_decay[HEAD_DECAYS];  // summed from the root to this node
};

// A state cannot be rolled back, so a tree's nodes leave it alone and each writes one of these.
// Records are aligned to only 4 bytes.
struct NodeRecord {
    float conv_input[CHANNELS];
    HeadUpdate heads[VALUE_HEADS];
};

// Loads four floats that need not be 16-byte aligned.
__forceinline__ void load_unaligned(float* to, const float* from) {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        to[i] = from[i];
    }
}

// Shifts `count` new inputs into four channels of the convolution's state, which counts as zeros if
// `fresh`. `load_input(to, i)` loads those channels of new input i.
template <class LoadInput>
__forceinline__ void shift_conv_state(RecurrentState& state, int channel, int count, bool fresh,
                                      LoadInput load_input) {
    constexpr int KEPT = CONV_KERNEL - 1;
    float shifted[KEPT][4] = {};
    #pragma unroll
    for (int i = 0; i < KEPT; i++) {
        if (i + count >= KEPT) {
            load_input(shifted[i], i + count - KEPT);
        } else if (!fresh) {
            load_float4(shifted[i], state.conv[i + count] + channel);
        }
    }
    #pragma unroll
    for (int i = 0; i < KEPT; i++) {
        store_float4(state.conv[i] + channel, shifted[i]);
    }
}
