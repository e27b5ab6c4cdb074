// From a row's projections to its q, k, v and rates.
#pragma once
#include "delta_net/delta_pass.cuh"

// Where the convolution finds a row's inputs, oldest first: in a row of this pass, in memory, or nowhere.
struct Window {
    int rows[CONV_KERNEL];
    const float* stored[CONV_KERNEL];

    __forceinline__ Window(const Args& a, const Span& span, int row) {
        int node = row < span.tree ? -1 : span.node(row), back = min(row, span.tree - 1);
        UNROLL for (int tap = CONV_KERNEL - 1; tap >= 0; tap--) {
            rows[tap] = -1, stored[tap] = nullptr;
            if (node >= 0) {
                if (node >= span.first_node) rows[tap] = span.tree + node - span.first_node;
                else stored[tap] = span.records[node].input;
                node = node_before(a, row, node);
            } else {
                if (back >= span.first) rows[tap] = back;
                else if (!span.fresh) stored[tap] = span.state->recent[CONV_KERNEL - 1 + back - span.first];
                back--;
            }
        }
    }

    // Four channels, through silu.
    __forceinline__ void convolve(const Args& a, float (&v)[4], int channel) const {
        float weights[4 * CONV_KERNEL], inputs[CONV_KERNEL][4] = {};
        UNROLL for (int i = 0; i < 4 * CONV_KERNEL; i += 4) load_float4(weights + i, a.conv_weight + channel * CONV_KERNEL + i);
        UNROLL for (int tap = 0; tap < CONV_KERNEL; tap++) {
            if (rows[tap] >= 0) load_results(inputs[tap], a.qkv_gate, rows[tap], 0, channel);
            else if (stored[tap]) load_unaligned(inputs[tap], stored[tap] + channel);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            float sum = 0.f;
            UNROLL for (int tap = 0; tap < CONV_KERNEL; tap++) sum += weights[i * CONV_KERNEL + tap] * inputs[tap][i];
            v[i] = swiglu(sum, 1.f);
        }
    }

    // A warp makes a QUERY or KEY. Returns whether this lane has four of its values.
    __forceinline__ bool direction(const Args& a, float (&v)[4], int which, int key_head) const {
        const int at = threadIdx.x % 32 * 4;
        convolve(a, v, (which * KEY_HEADS + key_head) * KEY_DIM + at % KEY_DIM);
        const float squares = v[0] * v[0] + v[1] * v[1] + v[2] * v[2] + v[3] * v[3];
        const float factor = rsqrtf(warp_sum(at < KEY_DIM ? squares : 0.f) + a.eps);
        UNROLL for (int i = 0; i < 4; i++) v[i] *= factor;
        return at < KEY_DIM;
    }
};

__forceinline__ Gates rates_of(float strength, float biased_step, float rate) {
    return {1.f / (1.f + expf(-strength)), rate * (fmaxf(biased_step, 0.f) + log1pf(expf(-fabsf(biased_step))))};
}
