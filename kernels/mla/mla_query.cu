// Finishes the queries of a group of heads, as halves that carry the scores' scale. Their rotated values go to
// their place in the latent's space; the QK_NOPE_DIM ones wait for mla_heads to move them there.
// A thread takes four values (x) of one token (y).
//
// Parameters: KV_LORA_RANK, HEAD_DIM, QK_NOPE_DIM.
#include "mla/mla.cuh"
#include "gemm/linear.cuh"

struct Args {
    GemmResults results;    // the first matrix is q, for all heads
    const float2* cos_sin;  // [position][rotated dimensions / 2]
    const int* positions;   // [token]
    u16* q_nope;            // FP16 [token][head][QK_NOPE_DIM]
    u16* q;                 // FP16 [token][head][HEAD_DIM]
    int first_head;
    int heads;
    float scale;            // of the attention scores
    int padding;
};

constexpr int KEY_SIZE = QK_NOPE_DIM + ROTATED;

extern "C" __global__ void __launch_bounds__(THREADS) mla_query(const __grid_constant__ Args a) {
    const int index = 4 * (blockIdx.x * THREADS + threadIdx.x), head = index / KEY_SIZE, at = index % KEY_SIZE;
    const int token = blockIdx.y, position = a.positions[token];
    await_previous_kernel();
    allow_next_kernel();
    if (head >= a.heads) return;
    float v[4];
    load_results(v, a.results, token, 0, a.first_head * KEY_SIZE + index);
    if (at >= QK_NOPE_DIM) rotate_four(v, a.cos_sin, position, at - QK_NOPE_DIM);
    UNROLL for (int i = 0; i < 4; i++) v[i] = clamp_to_f16(v[i] * (a.scale * LOG2_E));
    const size_t query = token * a.heads + head;
    u16* to = at < QK_NOPE_DIM ? a.q_nope + query * QK_NOPE_DIM + at : a.q + query * HEAD_DIM + KV_LORA_RANK + at - QK_NOPE_DIM;
    *(uint2*)to = make_uint2(pack_f16x2(v[0], v[1]), pack_f16x2(v[2], v[3]));
}
