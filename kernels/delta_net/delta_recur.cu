// The recurrent form, for short runs and for trees. A block takes a slice of a head (x) of one sequence (y).
// A node continues from its parent's memory, which is rebuilt from the records unless the parent came just before.
//
// Parameters: N_EMBD, which is 0 if delta_inputs has run. Otherwise there is one row, of that width, and
// this kernel makes its own inputs; the strength and step matrices have the formats A and B.
#include "delta_net/delta_slice.cuh"
#include "delta_net/delta_window.cuh"
#include "quant.cuh"

constexpr int STAGED = N_EMBD ? 1 : 16;  // rows

struct __align__(16) Inputs {
    float directions[2][KEY_DIM], v[SLICE];
    Gates rates;
};

struct Shared {
    Inputs rows[STAGED];
    float sums[3][WARPS];
    float weights[2][const_max(N_EMBD / 32, 1)][36];  // by run of 32, padded against bank conflicts
};
static_assert(sizeof(Shared) <= SHARED_BYTES && WARPS == 4);

__forceinline__ void stage(const Args& a, Shared& s, int first, int count) {
    constexpr int QUADS = KEY_DIM / 4;
    const int head = Slice::head(), local = threadIdx.x / 8, at = threadIdx.x % 8 * 4;
    if (local >= count) return;
    const NormedQK& from = a.normed_qk[(first + local) * KEY_HEADS + head % KEY_HEADS];
    uint2 halves[2][QUADS / 8][2];
    UNROLL for (int which = 0; which < 2; which++) UNROLL for (int i = 0; i < QUADS / 8; i++)
        UNROLL for (int h = 0; h < 2; h++) halves[which][i][h] = *(const uint2*)(from.halves[which][h] + 32 * i + at);
    float v[4];
    load_float4(v, a.out + (size_t)(first + local) * VALUES + head * VALUE_DIM + Slice::first_column() + at);
    if (at == 0) s.rows[local].rates = a.gates[(first + local) * VALUE_HEADS + head];
    store_float4(s.rows[local].v + at, v);
    UNROLL for (int which = 0; which < 2; which++) UNROLL for (int i = 0; i < QUADS / 8; i++) {
        const uint2 high = halves[which][i][HIGH], low = halves[which][i][LOW];
        const auto sum = [](u32 x, u32 y) { return f16_to_f32(x) + f16_to_f32(y); };
        *(float4*)(s.rows[local].directions[which] + 32 * i + at) = make_float4(
            sum(high.x, low.x), sum(high.x >> 16, low.x >> 16), sum(high.y, low.y), sum(high.y >> 16, low.y >> 16));
    }
}

// The head's row of a narrow matrix, times the norm's weights. Half the block takes each matrix.
template <class Q>
__forceinline__ void decode_row(const Args& a, Shared& s, int which) {
    const u8* row = a.beta_alpha.matrices[which].data + (size_t)Slice::head() * bytes_of<Q>(N_EMBD);
    for (int run = threadIdx.x % (THREADS / 2); run < N_EMBD / 32; run += THREADS / 2) {
        float w[32], norm[4];
        dequantize_run<Q>(w, row, run);
        UNROLL for (int i = 0; i < 32; i += 4) {
            load_float4(norm, a.norm_weight + 32 * run + i);
            UNROLL for (int j = 0; j < 4; j++) w[i + j] *= norm[j];
            store_float4(s.weights[which][run] + i, w + i);
        }
    }
}

// Warps 0, 1 and 2 make q, k and v. This is a lane's first channel.
__forceinline__ int own_channel() {
    const int warp = threadIdx.x / 32, at = threadIdx.x % 32 * 4;
    if (warp < 2) return (warp * KEY_HEADS + Slice::head() % KEY_HEADS) * KEY_DIM + at % KEY_DIM;
    return FIRST_VALUE + Slice::head() * VALUE_DIM + Slice::first_column() + at % SLICE;
}

// All that can be done for a lone row while its wide projections are still being made.
__forceinline__ void prepare_row(const Args& a, Shared& s, const RecurrentState& state) {
    prefetch_l2(a.conv_weight + own_channel() * CONV_KERNEL);
    UNROLL for (int i = 0; i < CONV_KERNEL - 1; i++) prefetch_l2(state.recent[i] + own_channel());
    load_codebook<A>(), load_codebook<B>();
    __syncthreads();
    if (threadIdx.x < THREADS / 2) decode_row<A>(a, s, 0);
    else decode_row<B>(a, s, 1);
    __syncthreads();
}

__forceinline__ void make_row(const Args& a, Shared& s, const Span& span, float step_bias, float rate) {
    const int head = Slice::head(), warp = threadIdx.x / 32, at = threadIdx.x % 32 * 4;
    constexpr int ROUNDS = const_max(ceil_div(N_EMBD, 4 * THREADS), 1);
    float x[ROUNDS][4] = {}, v[4], dots[2] = {}, squares = 0.f;
    UNROLL for (int r = 0; r < ROUNDS; r++)
        if (const int column = 4 * (r * THREADS + threadIdx.x); column < N_EMBD) load_float4(x[r], a.x + column);
    const Window window(a, span, 0);
    if (warp < 2) {
        if (window.direction(a, v, warp, head % KEY_HEADS)) store_float4(s.rows[0].directions[warp] + at, v);
    } else if (warp == 2 && at < SLICE) {
        window.convolve(a, v, own_channel());
        store_float4(s.rows[0].v + at, v);
    }
    UNROLL for (int r = 0; r < ROUNDS; r++) {
        const int column = min(4 * (r * THREADS + (int)threadIdx.x), const_max(N_EMBD - 4, 0));
        UNROLL for (int which = 0; which < 2; which++) {
            load_float4(v, s.weights[which][column / 32] + column % 32);
            UNROLL for (int i = 0; i < 4; i++) dots[which] += v[i] * x[r][i];
        }
        UNROLL for (int i = 0; i < 4; i++) squares += x[r][i] * x[r][i];
    }
    const float sums[3] = {warp_sum(dots[0]), warp_sum(dots[1]), warp_sum(squares)};
    if (at == 0) {
        UNROLL for (int i = 0; i < 3; i++) s.sums[i][warp] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    const auto total = [&](int i) { return s.sums[i][0] + s.sums[i][1] + s.sums[i][2] + s.sums[i][3]; };
    const float factor = rsqrtf(total(2) / const_max(N_EMBD, 1) + a.eps);
    const auto result = [&](int which) { return scale_and_bias(a.beta_alpha.matrices[which], total(which) * factor, head); };
    s.rows[0].rates = rates_of(result(0), result(1) + step_bias, rate);
}

// Returns the row's correction.
__forceinline__ float2 advance(const Args& a, Slice& memory, const Inputs& in, int row) {
    float q[Slice::KEYS], k[Slice::KEYS];
    UNROLL for (int i = 0; i < Slice::KEYS; i += 4)
        load_float4(q + i, in.directions[QUERY] + Slice::key(i)), load_float4(k + i, in.directions[KEY] + Slice::key(i));
    memory.scale(expf(in.rates.log_decay));
    const float2 known = memory.read(k), v = *(const float2*)(in.v + Slice::column() % SLICE);
    const float2 u = make_float2(in.rates.strength * (v.x - known.x), in.rates.strength * (v.y - known.y));
    memory.add(k, u);
    const float2 result = memory.read(q);
    float* out = a.out + (size_t)row * VALUES + Slice::head() * VALUE_DIM + Slice::column();
    if (threadIdx.x % 32 < 4) *(float2*)out = result;
    return u;
}

// Goes through a tree's rows. All slices of a head write the same keys and logs, so that none waits for another.
struct Climber {
    Slice root;
    int node = -1;  // whose memory is at hand
    float log = 0.f;

    __forceinline__ void visit(const Args& a, const Span& span, Slice& memory, const Inputs& in, int row) {
        const int head = Slice::head(), lane = threadIdx.x % 32, parent = node_before(a, row, span.node(row));
        if (row == span.tree) root = memory;
        if (parent != node) {
            log = parent < 0 ? 0.f : span.records[parent].heads[head].log;
            memory = root;
            memory.scale(expf(log));
            for (int n = parent; n >= 0; n = node_before(a, row, n)) memory.add(span.records[n].heads[head], log);
        }
        const float2 u = advance(a, memory, in, row);
        node = span.node(row), log += in.rates.log_decay;
        Addition& own = span.records[node].heads[head];
        UNROLL for (int i = 0; i < KEY_DIM; i += 32) own.key[i + lane] = in.directions[KEY][i + lane];
        if (lane < 4) own.correction[Slice::column()] = u.x, own.correction[Slice::column() + 1] = u.y;
        if (lane == 0) own.log = log;
        __syncwarp();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) delta_recur(const __grid_constant__ Args a) {
    Shared& s = *(Shared*)dynamic_shared();
    const Span span(a, blockIdx.y);
    const int head = Slice::head(), begin = span.chunked ? span.tree : span.first;
    const float step_bias = a.dt_bias[head], rate = a.ssm_a[head];
    if (begin < span.end) {
        if (threadIdx.x < KEY_DIM) prefetch_l2(&span.state->memory[head][threadIdx.x][Slice::first_column()]);
        if constexpr (N_EMBD > 0) prepare_row(a, s, *span.state);
    }
    await_previous_kernel();
    allow_next_kernel();
    if (begin == span.end) return;

    Slice memory = {};
    if (!span.fresh || span.chunked) memory.load(*span.state);
    else if (begin == span.tree) memory.store(*span.state);
    Climber climber;
    for (int first = begin; first < span.end; first += STAGED) {
        const int count = min(STAGED, span.end - first);
        if constexpr (N_EMBD > 0) make_row(a, s, span, step_bias, rate);
        else stage(a, s, first, count);
        __syncthreads();
        _Pragma("unroll 1") for (int row = first; row < first + count; row++) {
            if (row >= span.tree) climber.visit(a, span, memory, s.rows[row - first], row);
            else advance(a, memory, s.rows[row - first], row);
            if (row + 1 == span.tree) memory.store(*span.state);
        }
        if (N_EMBD > 0) break;
        __syncthreads();
    }
}
