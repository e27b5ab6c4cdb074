// One token times up to three matrices, with the norm before and the activation, rope or residual after.
//
// Every block first turns the input into 16-bit integers in shared memory, with a scale for each run
// of 32. Then each warp takes pairs of rows. It streams their bytes, whatever their alignment, through
// its own ring of STAGES buffers with 16-byte copies; each lane decodes LANE_RUNS runs of each row a step.
//
// Parameters: formats A, B, C; COLUMNS, NORM, EPILOGUE, LANE_RUNS, STAGES; for ROPE, HEAD_DIM and ROPE_NEOX.
#pragma once
#include "attention/kv.cuh"
#include "gemm/linear.cuh"
#include "quant.cuh"

enum { STORE, ADD, GATE, ROPE, CLAMPED_GATE, STORE_ONE };  // the last has one matrix
constexpr bool GATED = EPILOGUE == GATE || EPILOGUE == CLAMPED_GATE;

struct Matvec {
    Matrix matrices[3];
    Rope rope;                 // only for the ROPE epilogue
    const float* x;            // [COLUMNS]
    const float* norm_weight;  // [COLUMNS], only if NORM
    float* out;
    float eps;
    int padding;
};

constexpr int WARPS = THREADS / 32, ROW_RUNS = COLUMNS / 32;
constexpr int STEP_VALUES = LANE_RUNS * 32 * 32, STEPS = ceil_div(COLUMNS, STEP_VALUES);

template <class Q> constexpr int STEP_BYTES = bytes_of<Q>(STEP_VALUES);
template <class Q> constexpr bool ALIGNED = STEP_BYTES<Q> % 16 == 0 && bytes_of<Q>(COLUMNS) % 16 == 0;
template <class Q> constexpr int STEP_CHUNKS = ceil_div(STEP_BYTES<Q>, 16) + !ALIGNED<Q>;
constexpr int BUFFER_CHUNKS = const_max(STEP_CHUNKS<A>, const_max(STEP_CHUNKS<B>, STEP_CHUNKS<C>)) + 1;  // loads overshoot

struct Shared {
    uint4 buffers[WARPS][STAGES][2][BUFFER_CHUNKS];
    uint4 x[4][ROW_RUNS + 2];  // [quarter of a run][run]; the padding spreads the writes over banks
    float2 sums[ROW_RUNS];     // of each half of a run, in units of its scale
    float scales[ROW_RUNS];
    float squares[32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The two rows that a warp works on together: those that the epilogue combines.
struct Pair {
    int which[2], row[2];

    __forceinline__ Pair(const Matvec& a, int index) {
        if (GATED) {
            which[0] = 0, which[1] = 1, row[0] = row[1] = index;
            return;
        }
        const int first = (a.matrices[0].rows + 1) / 2, second = first + (a.matrices[1].rows + 1) / 2;
        which[0] = which[1] = EPILOGUE == STORE_ONE ? 0 : (index >= first) + (index >= second);
        index -= index >= second ? second : index >= first ? first : 0;
        if (EPILOGUE == ROPE && ROPE_NEOX) {
            row[0] = index / (HEAD_DIM / 2) * HEAD_DIM + index % (HEAD_DIM / 2), row[1] = row[0] + HEAD_DIM / 2;
        } else {
            row[0] = 2 * index, row[1] = min(row[0] + 1, a.matrices[which[0]].rows - 1);
        }
    }

    static __forceinline__ int count(const Matvec& a) {
        if (GATED) return a.matrices[0].rows;
        return (a.matrices[0].rows + 1) / 2 + (a.matrices[1].rows + 1) / 2 + (a.matrices[2].rows + 1) / 2;
    }

    // Calls f with the formats of both rows.
    template <class F>
    __forceinline__ void with_formats(F f) const {
        if constexpr (GATED) f(A{}, B{});
        else with_format<A, B, C>(which[0], [&](auto q) { f(q, q); });
    }

    template <class Q>
    __forceinline__ const u8* source(const Matvec& a, int i, int step) const {
        return a.matrices[which[i]].data + (size_t)row[i] * bytes_of<Q>(COLUMNS) + step * STEP_BYTES<Q>;
    }
};

template <class Q>
__forceinline__ int skew_of(const u8* source) { return ALIGNED<Q> ? 0 : (int)((size_t)source & 15); }

template <class Q>
__forceinline__ int bytes_in(int step) {
    return COLUMNS % STEP_VALUES && step == STEPS - 1 ? bytes_of<Q>(COLUMNS % STEP_VALUES) : STEP_BYTES<Q>;
}

template <class Q>
__forceinline__ void stage(uint4* buffer, const u8* source, int step) {
    const int lane = threadIdx.x % 32, skew = skew_of<Q>(source), end = skew + bytes_in<Q>(step);
    UNROLL for (int i = 0; i < STEP_CHUNKS<Q>; i += 32)
        if (16 * (i + lane) < end) cp_async(buffer + i + lane, source - skew + 16 * (i + lane));
}

// Walks a warp's steps ahead of the arithmetic.
struct Cursor {
    int index, stride, step;
    Pair pair;

    __forceinline__ void advance(const Matvec& a) {
        if (++step < STEPS) return;
        step = 0, index += stride;
        pair = Pair(a, index);
    }

    __forceinline__ void fetch(const Matvec& a, uint4 (&buffers)[2][BUFFER_CHUNKS]) {
        if (index < Pair::count(a)) {
            pair.with_formats([&](auto p, auto q) {
                stage<decltype(p)>(buffers[0], pair.source<decltype(p)>(a, 0, step), step);
                stage<decltype(q)>(buffers[1], pair.source<decltype(q)>(a, 1, step), step);
            });
            advance(a);
        }
        cp_async_commit();
    }
};

// Four threads to a run. Returns the norm's factor, which is applied to the results.
__forceinline__ float quantise_input(const Matvec& a, Shared& s) {
    float squares = 0.f;
    _Pragma("unroll 4") for (int base = 0; base < COLUMNS / 8; base += THREADS) {
        const bool inside = base + threadIdx.x < COLUMNS / 8;
        const int at = inside ? base + threadIdx.x : 0;
        float v[8], top = 0.f;
        load_float4(v, a.x + 8 * at), load_float4(v + 4, a.x + 8 * at + 4);
        if (NORM) {
            float w[8];
            load_float4(w, a.norm_weight + 8 * at), load_float4(w + 4, a.norm_weight + 8 * at + 4);
            UNROLL for (int i = 0; i < 8; i++) squares += inside ? v[i] * v[i] : 0.f, v[i] *= w[i];
        }
        UNROLL for (int i = 0; i < 8; i++) top = fmaxf(top, fabsf(v[i]));
        top = fmaxf(warp_max<4>(top), 1e-30f);
        const float inverse = __fdividef(32760.f, top);
        u32 pairs[4];
        int sum = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
            pairs[i] = __byte_perm(__float_as_uint(fmaf(v[2 * i], inverse, 12582912.f)),
                                   __float_as_uint(fmaf(v[2 * i + 1], inverse, 12582912.f)), 0x5410);
            sum = __dp2a_lo((int)pairs[i], 0x0101, sum);
        }
        sum += __shfl_xor_sync(FULL_MASK, sum, 1);
        if (!inside) continue;
        s.x[at % 4][at / 4] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        if (at % 2 == 0) ((float*)s.sums)[at / 2] = sum;
        if (at % 4 == 0) s.scales[at / 4] = top * (1.f / 32760.f);
    }
    if (NORM) return rsqrtf(block_sum(squares, s.squares) / COLUMNS + a.eps);
    __syncthreads();
    return 1.f;
}

template <class Q>
__forceinline__ float dot(const u8* bytes, int run, const u32 (&x)[16], float2 sums) {
    if constexpr (Q::FLOAT) {
        float w[32], total = 0.f;
        dequantize_run<Q>(w, bytes, run);
        UNROLL for (int i = 0; i < 32; i++) total += w[i] * (int)(short)(x[i / 2] >> i % 2 * 16);
        return total;
    } else {
        const Run r = decode_run<Q>(bytes, run);
        int dots[2] = {};
        UNROLL for (int i = 0; i < 8; i++)
            dots[i / 4] = __dp2a_hi((int)x[2 * i + 1], (int)r.q[i], __dp2a_lo((int)x[2 * i], (int)r.q[i], dots[i / 4]));
        const auto part = [&](int h, int integer, float sum) {
            const float scaled = r.scale[h] * (Q::ZERO ? integer - Q::ZERO * sum : (float)integer);
            return Q::OFFSET ? fmaf(r.offset[h], sum, scaled) : scaled;
        };
        if constexpr (Q::SPLIT) return part(0, dots[0], sums.x) + part(1, dots[1], sums.y);
        else return part(0, dots[0] + dots[1], sums.x + sums.y);
    }
}

template <class P, class Q>
__forceinline__ void accumulate(float2& total, const Shared& s, const u8* first, const u8* second, int step) {
    UNROLL for (int i = 0; i < LANE_RUNS; i++) {
        const int local = 32 * i + threadIdx.x % 32, run = step * LANE_RUNS * 32 + local;
        if (COLUMNS % STEP_VALUES && run >= ROW_RUNS) break;
        u32 x[16];
        UNROLL for (int j = 0; j < 4; j++) {
            const uint4 v = s.x[j][run];
            x[4 * j] = v.x, x[4 * j + 1] = v.y, x[4 * j + 2] = v.z, x[4 * j + 3] = v.w;
        }
        total.x += s.scales[run] * dot<P>(first, local, x, s.sums[run]);
        total.y += s.scales[run] * dot<Q>(second, local, x, s.sums[run]);
    }
}

__forceinline__ void write_pair(const Matvec& a, const Pair& pair, float2 v, float2 angle, int entry) {
    const Matrix& m = a.matrices[pair.which[0]];
    v = make_float2(scale_and_bias(m, v.x, pair.row[0]), scale_and_bias(a.matrices[pair.which[1]], v.y, pair.row[1]));
    if (GATED) {
        a.out[pair.row[0]] = gated_activation<EPILOGUE == CLAMPED_GATE>(v.x, v.y);
    } else if (EPILOGUE == ADD) {  // each result has one writer: the atomic only spares it the wait for a load
        atomicAdd(a.out + pair.row[0], v.x);
        if (pair.row[1] != pair.row[0]) atomicAdd(a.out + pair.row[1], v.y);
    } else {
        if (EPILOGUE == ROPE && pair.which[0] < 2) v = rotate(v, angle);
        if (EPILOGUE == ROPE && pair.which[0] > 0) {
            u16* to = (u16*)a.rope.kv_cache + ((size_t)entry * 2 + pair.which[0] - 1) * m.rows;
            const u32 halves = pack_f16x2(clamp_to_f16(v.x), clamp_to_f16(v.y));
            to[pair.row[0]] = halves, to[pair.row[1]] = halves >> 16;
        } else {
            a.out[m.out_offset + pair.row[0]] = v.x, a.out[m.out_offset + pair.row[1]] = v.y;
        }
    }
}

// As one of so many blocks that share the rows.
__forceinline__ void run_matvec(const Matvec& a, int block, int blocks) {
    Shared& s = *(Shared*)dynamic_shared();
    const int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0), start = warp * blocks + block;
    auto& ring = s.buffers[warp];
    Cursor ahead{start, WARPS * blocks, 0, Pair(a, start)};
    _Pragma("unroll 1") for (int i = 0; i < STAGES; i++) ahead.fetch(a, ring[i]);
    load_codebook<A>(), load_codebook<B>(), load_codebook<C>();
    if (NORM && threadIdx.x < ROW_RUNS) prefetch_l2(a.norm_weight + 32 * threadIdx.x);
    const int position = EPILOGUE == ROPE ? *a.rope.positions : 0, entry = EPILOGUE == ROPE ? *a.rope.slot_mapping : 0;

    await_previous_kernel();
    allow_next_kernel();
    const float factor = quantise_input(a, s);

    int slot = 0;
    for (int index = start; index < Pair::count(a); index += WARPS * blocks) {
        const Pair pair(a, index);
        float2 total = make_float2(0.f, 0.f), angle = total;
        if (EPILOGUE == ROPE) angle = a.rope.cos_sin[position * (HEAD_DIM / 2) + index % (HEAD_DIM / 2)];
        _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
            cp_async_wait<STAGES - 1>();
            __syncwarp();
            pair.with_formats([&](auto p, auto q) {
                using P = decltype(p);
                using Q = decltype(q);
                accumulate<P, Q>(total, s, (const u8*)ring[slot][0] + skew_of<P>(pair.source<P>(a, 0, step)),
                                 (const u8*)ring[slot][1] + skew_of<Q>(pair.source<Q>(a, 1, step)), step);
            });
            __syncwarp();
            ahead.fetch(a, ring[slot]);
            slot = slot + 1 == STAGES ? 0 : slot + 1;
        }
        total = make_float2(warp_sum(total.x) * factor, warp_sum(total.y) * factor);
        if (threadIdx.x % 32 == 0) write_pair(a, pair, total, angle, entry);
    }
}
