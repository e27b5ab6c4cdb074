// The small steps between the matmuls. ntx_gds/backend/cpu/core.py specifies them.
#pragma once
#include <stdbool.h>
#include <stddef.h>

// Computes x / sqrt(mean(x^2) + eps) * weight for each row of x, [row, column].
void rms_norm_rows(const float* x, const float* weight, size_t num_rows, int columns, float eps,
                   float* out);

// Rotates the leading pairs of each head in place. The heads are [row, head, head_dim], and
// `cos_sin` is [row, pair, 2].
void rope_rows(float* heads, const float* cos_sin, size_t num_rows, int num_heads, int head_dim,
               int num_pairs, bool is_neox);

// Computes silu(gate) * up.
void swiglu_values(const float* gate, const float* up, size_t count, float* out);

// Computes gelu(gate) * up, with GELU in its tanh form.
void geglu_values(const float* gate, const float* up, size_t count, float* out);
