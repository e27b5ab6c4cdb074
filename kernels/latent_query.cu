// Finishes the queries of a group of heads, as halves that carry the scores' scale. Their rotated values go to
// their place in the latent's space; the PLAIN ones wait for latent_heads to move them there.
// A thread takes four values (x) of one token (y).
//
// Parameters: LATENT, HEAD_SIZE, PLAIN.
#include "latent.cuh"
#include "linear.cuh"

struct Args {
    Products products;
    const float2* angles;
    const int* positions;
    u16* plain;    // [token][head][PLAIN]
    u16* queries;  // [token][head][HEAD_SIZE]
    int first_head, heads;
    float scale;
    int unused;
};

constexpr int KEY_SIZE = PLAIN + ROTATED;

extern "C" __global__ void __launch_bounds__(THREADS) latent_query(const __grid_constant__ Args a) {
    const int index = 4 * (blockIdx.x * THREADS + threadIdx.x), head = index / KEY_SIZE, at = index % KEY_SIZE;
    const int token = blockIdx.y, position = a.positions[token];
    await_previous_kernel();
    admit_next_kernel();
    if (head >= a.heads) return;
    float v[4];
    a.products.load(v, token, 0, a.first_head * KEY_SIZE + index);
    if (at >= PLAIN) rotate_four(v, a.angles, position, at - PLAIN);
    UNROLL for (int i = 0; i < 4; i++) v[i] = clamp_to_half(v[i] * (a.scale * LOG2_E));
    const size_t query = token * a.heads + head;
    u16* to = at < PLAIN ? a.plain + query * PLAIN + at : a.queries + query * HEAD_SIZE + LATENT + at - PLAIN;
    *(uint2*)to = make_uint2(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]));
}
