// Turns a row's projections into its q, k, v and gates.
#pragma once
#include "delta_net/delta_pass.cuh"

// Says where the causal convolution finds each of a row's inputs, oldest first. An input is in a
// row of this pass, or is stored in a state or record, or comes before the sequence and is zero.
struct ConvWindow {
    int rows[CONV_KERNEL];             // or -1
    const float* stored[CONV_KERNEL];  // or null

    // Walks back from the row: up its tree, then through the run, and then into the state.
    __forceinline__ ConvWindow(const Args& args, const Span& span, int row) {
        int node = row < span.tree_begin ? -1 : span.node_of(row);
        int run_row = min(row, span.tree_begin - 1);
        #pragma unroll
        for (int tap = CONV_KERNEL - 1; tap >= 0; tap--) {
            rows[tap] = -1;
            stored[tap] = nullptr;
            if (node >= 0) {
                if (node >= span.first_node) {
                    rows[tap] = span.tree_begin + node - span.first_node;
                } else {
                    stored[tap] = span.records[node].conv_input;
                }
                node = node_before(args, row, node);
            } else {
                if (run_row >= span.begin) {
                    rows[tap] = run_row;
                } else if (!span.fresh) {
                    stored[tap] = span.state->conv[CONV_KERNEL - 1 + run_row - span.begin];
                }
                run_row--;
            }
        }
    }

    // Convolves four channels, and applies SiLU.
    __forceinline__ void convolve(const Args& args, float (&out)[4], int channel) const {
        float weights[4 * CONV_KERNEL];  // [channel][tap]
        float inputs[CONV_KERNEL][4] = {};
        #pragma unroll
        for (int i = 0; i < 4 * CONV_KERNEL; i += 4) {
            load_float4(weights + i, conv_weights_of(args, channel) + i);
        }
        #pragma unroll
        for (int tap = 0; tap < CONV_KERNEL; tap++) {
            if (rows[tap] >= 0) {
                load_conv_input(inputs[tap], args, rows[tap], channel);
            } else if (stored[tap]) {
                load_unaligned(inputs[tap], stored[tap] + channel);
            }
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            float sum = 0.f;
            #pragma unroll
            for (int tap = 0; tap < CONV_KERNEL; tap++) {
                sum += weights[i * CONV_KERNEL + tap] * inputs[tap][i];
            }
            out[i] = swiglu(sum, 1.f);
        }
    }

    // Makes a key head's L2-normalised QUERY or KEY. The whole warp calls this. Returns whether
    // this lane has four of its values.
    __forceinline__ bool normed_head(const Args& args, float (&out)[4], int which,
                                     int key_head) const {
        const int dim = threadIdx.x % WARP_SIZE * 4;
        convolve(args, out, (which * KEY_HEADS + key_head) * KEY_DIM + dim % KEY_DIM);
        const float squares = out[0] * out[0] + out[1] * out[1] + out[2] * out[2] + out[3] * out[3];
        const float inv_norm = rsqrtf(warp_sum(dim < KEY_DIM ? squares : 0.f) + args.qk_eps);
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            out[i] *= inv_norm;
        }
        return dim < KEY_DIM;
    }
};

// Makes a head's gates. `dt` is its alpha projection plus `dt_bias`.
__forceinline__ Gates gates_of(float beta_logit, float dt, float ssm_a) {
    return {sigmoid(beta_logit), ssm_a * softplus_of(dt)};
}
