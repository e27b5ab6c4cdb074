#include "cpu/backend/rowwise.h"

#include <math.h>

#include "cores/arithmetic.h"
#include "cpu/backend/floats.h"

void rms_norm_rows(const float* x, const float* weight, size_t num_rows, int columns, float eps,
                   float* out) {
    for (size_t row = 0; row < num_rows; row++) {
        const float* values = x + row * columns;
        const float mean_square = dot_floats(values, values, columns) / columns;
        const float scale = 1.f / sqrtf(mean_square + eps);
        for (int i = 0; i < columns; i++) {
            out[row * columns + i] = values[i] * scale * weight[i];
        }
    }
}

// Pair i consists of first[i * stride] and second[i * stride].
static inline void rotate_pairs(float* first, float* second, int stride, const float* cos_sin,
                                int num_pairs) {
    for (int i = 0; i < num_pairs; i++) {
        const float cosine = cos_sin[2 * i];
        const float sine = cos_sin[2 * i + 1];
        const float a = first[i * stride];
        const float b = second[i * stride];
        first[i * stride] = a * cosine - b * sine;
        second[i * stride] = a * sine + b * cosine;
    }
}

void rope_rows(float* heads, const float* cos_sin, size_t num_rows, int num_heads, int head_dim,
               int num_pairs, bool is_neox) {
    for (size_t row = 0; row < num_rows; row++) {
        const float* angles = cos_sin + row * num_pairs * 2;
        for (int head = 0; head < num_heads; head++) {
            float* values = heads + (row * num_heads + head) * head_dim;
            if (is_neox) {
                rotate_pairs(values, values + num_pairs, 1, angles, num_pairs);
            } else {
                rotate_pairs(values, values + 1, 2, angles, num_pairs);
            }
        }
    }
}

void swiglu_values(const float* gate, const float* up, size_t count, float* out) {
    size_t i = 0;
    for (; i + FLOAT_LANES <= count; i += FLOAT_LANES) {
        const FloatVector gates = load_floats(gate + i);
        const FloatVector silu = gates / (1.f + exp_floats(-gates));
        store_floats(out + i, silu * load_floats(up + i));
    }
    for (; i < count; i++) {
        out[i] = gate[i] / (1.f + expf(-gate[i])) * up[i];
    }
}

void geglu_values(const float* gate, const float* up, size_t count, float* out) {
    size_t i = 0;
    for (; i + FLOAT_LANES <= count; i += FLOAT_LANES) {
        const FloatVector gates = load_floats(gate + i);
        const FloatVector slopes = GELU_SLOPE + GELU_CURVE * gates * gates;
        const FloatVector gelu = gates / (1.f + exp_floats(-slopes * gates));
        store_floats(out + i, gelu * load_floats(up + i));
    }
    for (; i < count; i++) {
        out[i] = gated_activation(gate[i], up[i], GATE_GEGLU, 0.f);
    }
}
