// Multiplies one token by up to three matrices. An RMS norm may be fused in before, and the
// activation, RoPE or the residual add after.
//
// Every block first quantises the input to 16-bit integers in shared memory, with a scale for each
// run of 32. Then each warp takes pairs of rows. It streams their bytes, whatever their alignment,
// through its own ring of STAGES buffers, in 16-byte chunks. In a step, each lane decodes LANE_RUNS
// runs of both rows.
//
// The CPU's kernels give the same bits, so the order of a row's sum is fixed: lane l adds up runs
// l, l + 32 and so on, and `warp_sum` joins the lanes. No parameter changes that order.
//
// Parameters: formats A, B, C; COLUMNS, NORM, LANE_RUNS, STAGES; and those of matvec_epilogue.cuh.
#pragma once
#include "gemm/matvec_epilogue.cuh"
#include "quant.cuh"

constexpr int ROW_RUNS = COLUMNS / RUN_VALUES;
constexpr int STEP_VALUES = LANE_RUNS * WARP_SIZE * RUN_VALUES;
constexpr int STEPS = ceil_div(COLUMNS, STEP_VALUES);
constexpr int TAIL_VALUES = COLUMNS % STEP_VALUES;  // in the last step, if that is short

template <class Q>
constexpr int STEP_BYTES = bytes_of<Q>(STEP_VALUES);

// Whether every step of every row starts on a chunk's boundary.
template <class Q>
constexpr bool ALIGNED = STEP_BYTES<Q> % 16 == 0 && bytes_of<Q>(COLUMNS) % 16 == 0;

template <class Q>
constexpr int STEP_CHUNKS = ceil_div(STEP_BYTES<Q>, 16) + (ALIGNED<Q> ? 0 : 1);

// A buffer has a spare chunk, because a format's loads may overshoot.
constexpr int BUFFER_CHUNKS =
    const_max(STEP_CHUNKS<A>, const_max(STEP_CHUNKS<B>, STEP_CHUNKS<C>)) + 1;

struct Shared {
    uint4 buffers[WARPS][STAGES][2][BUFFER_CHUNKS];
    uint4 x[4][ROW_RUNS + 2];  // [quarter of a run][run], padded to spread writes over banks
    float2 x_sums[ROW_RUNS];   // of each half of a run, in units of its scale
    float x_scales[ROW_RUNS];
    float scratch[WARP_SIZE];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls `body` with the formats of a pair's two rows.
template <class Body>
__forceinline__ void with_formats(const RowPair& pair, Body body) {
    if constexpr (GATED) {
        body(A{}, B{});
    } else {
        with_format<A, B, C>(pair.matrix[0], [&](auto format) { body(format, format); });
    }
}

// Returns where a step of a pair's row i starts in global memory.
template <class Q>
__forceinline__ const u8* step_source(const Matvec& args, const RowPair& pair, int i, int step) {
    const u8* matrix = args.matrices[pair.matrix[i]].data;
    return matrix + (size_t)pair.row[i] * bytes_of<Q>(COLUMNS) + step * STEP_BYTES<Q>;
}

// Returns how many bytes past a chunk's boundary a step starts, at its source and in its buffer.
template <class Q>
__forceinline__ int misalignment(const u8* source) {
    return ALIGNED<Q> ? 0 : (int)((size_t)source & 15);
}

template <class Q>
__forceinline__ int bytes_in_step(int step) {
    const bool is_tail = TAIL_VALUES > 0 && step == STEPS - 1;
    return is_tail ? bytes_of<Q>(TAIL_VALUES) : STEP_BYTES<Q>;
}

// Starts the warp's copy of the chunks that cover one step of a row.
template <class Q>
__forceinline__ void copy_step(uint4* buffer, const u8* source, int step) {
    const int lane = threadIdx.x % WARP_SIZE;
    const int skew = misalignment<Q>(source);
    const int end = skew + bytes_in_step<Q>(step);
    #pragma unroll
    for (int first = 0; first < STEP_CHUNKS<Q>; first += WARP_SIZE) {
        const int byte = 16 * (first + lane);
        if (byte < end) {
            cp_async(buffer + first + lane, source - skew + byte);
        }
    }
}

// Walks through a warp's steps ahead of the arithmetic, and starts their copies.
struct Prefetcher {
    int index;   // of the pair
    int stride;  // from one of the warp's pairs to its next
    int step;
    RowPair pair;

    __forceinline__ void advance(const Matvec& args) {
        step++;
        if (step < STEPS) {
            return;
        }
        step = 0;
        index += stride;
        pair = RowPair(args, index);
    }

    // Commits a group even after the last pair, so that the number of groups in flight is constant.
    __forceinline__ void fetch_next(const Matvec& args, uint4 (&buffers)[2][BUFFER_CHUNKS]) {
        if (index < RowPair::count(args)) {
            with_formats(pair, [&](auto format0, auto format1) {
                using Q0 = decltype(format0);
                using Q1 = decltype(format1);
                copy_step<Q0>(buffers[0], step_source<Q0>(args, pair, 0, step), step);
                copy_step<Q1>(buffers[1], step_source<Q1>(args, pair, 1, step), step);
            });
            advance(args);
        }
        cp_async_commit();
    }
};

// Quantises the input into shared memory, with four threads to a run, and ends with a barrier.
// Returns the norm's 1 / RMS, which the caller applies to the results.
__forceinline__ float quantize_input(const Matvec& args, Shared& shared) {
    constexpr int QUARTERS = COLUMNS / 8;

    float sum_squares = 0.f;
    #pragma unroll 4
    for (int base = 0; base < QUARTERS; base += THREADS) {
        // Threads past the end go along, because the shuffles need the whole warp.
        const bool in_range = base + threadIdx.x < QUARTERS;
        const int quarter = in_range ? base + threadIdx.x : 0;
        float values[8];
        load_float4(values, args.x + 8 * quarter);
        load_float4(values + 4, args.x + 8 * quarter + 4);
        if (NORM) {
            float weights[8];
            load_float4(weights, args.norm_weight + 8 * quarter);
            load_float4(weights + 4, args.norm_weight + 8 * quarter + 4);
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                const float counted = in_range ? values[i] : 0.f;
                sum_squares = rounded_fma(counted, counted, sum_squares);
                values[i] = rounded_mul(values[i], weights[i]);
            }
        }

        float abs_max = 0.f;
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            abs_max = fmaxf(abs_max, fabsf(values[i]));
        }
        abs_max = fmaxf(warp_max<4>(abs_max), MIN_INPUT_RANGE);
        const float inv_scale = rounded_div(MAX_INPUT_LEVEL, abs_max);

        u32 pairs[4];
        int sum = 0;
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            const float low = rounded_fma(values[2 * i], inv_scale, INTEGER_ROUNDER);
            const float high = rounded_fma(values[2 * i + 1], inv_scale, INTEGER_ROUNDER);
            pairs[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x5410);
            sum = __dp2a_lo((int)pairs[i], 0x0101, sum);
        }
        sum += __shfl_xor_sync(FULL_MASK, sum, 1);

        if (!in_range) {
            continue;
        }
        shared.x[quarter % 4][quarter / 4] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        if (quarter % 2 == 0) {
            ((float*)shared.x_sums)[quarter / 2] = sum;
        }
        if (quarter % 4 == 0) {
            shared.x_scales[quarter / 4] = rounded_mul(abs_max, 1.f / MAX_INPUT_LEVEL);
        }
    }
    if (NORM) {
        return rsqrtf(rounded_fma(block_sum(sum_squares, shared.scratch), 1.f / COLUMNS, args.eps));
    }
    __syncthreads();
    return 1.f;
}

// Returns the dot product of a run of weights with a run of the input, in units of the input's
// scale. `x` holds pairs of 16-bit integers.
template <class Q>
__forceinline__ float dot_run(const u8* bytes, int run, const u32 (&x)[16], float2 x_sums) {
    if constexpr (Q::IS_FLOAT) {
        float weights[RUN_VALUES];
        dequantize_run<Q>(weights, bytes, run);
        // Eight interleaved sums, joined by halves, are what a CPU's vector of floats forms.
        float sums[8] = {};
        #pragma unroll
        for (int i = 0; i < RUN_VALUES; i++) {
            const float level = (short)(x[i / 2] >> (i % 2 * 16));
            sums[i % 8] = rounded_fma(weights[i], level, sums[i % 8]);
        }
        #pragma unroll
        for (int width = 4; width > 0; width /= 2) {
            #pragma unroll
            for (int i = 0; i < width; i++) {
                sums[i] = rounded_add(sums[i], sums[i + width]);
            }
        }
        return sums[0];
    } else {
        const Run weights = decode_run<Q>(bytes, run);
        int dots[2] = {};  // [half of the run]
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            int& dot = dots[i / 4];
            dot = __dp2a_lo((int)x[2 * i], (int)weights.q[i], dot);
            dot = __dp2a_hi((int)x[2 * i + 1], (int)weights.q[i], dot);
        }
        // The zero point and the offset are the same for all terms, so they need only the sum of x.
        const auto apply_scale = [&](int half, int dot, float x_sum) {
            const float centered = Q::ZERO ? rounded_fma(-Q::ZERO, x_sum, dot) : (float)dot;
            const float scaled = rounded_mul(weights.scale[half], centered);
            return Q::HAS_OFFSET ? rounded_fma(weights.offset[half], x_sum, scaled) : scaled;
        };
        if constexpr (Q::TWO_SCALES) {
            return rounded_add(apply_scale(0, dots[0], x_sums.x),
                               apply_scale(1, dots[1], x_sums.y));
        } else {
            return apply_scale(0, dots[0] + dots[1], x_sums.x + x_sums.y);
        }
    }
}

// Adds this lane's runs of one step to the dot products of both rows.
template <class Q0, class Q1>
__forceinline__ void accumulate_step(float2& dots, const Shared& shared, const u8* row0,
                                     const u8* row1, int step) {
    #pragma unroll
    for (int i = 0; i < LANE_RUNS; i++) {
        const int run_in_step = WARP_SIZE * i + threadIdx.x % WARP_SIZE;
        const int run = step * LANE_RUNS * WARP_SIZE + run_in_step;
        if (TAIL_VALUES > 0 && run >= ROW_RUNS) {
            break;
        }
        u32 x[16];
        #pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const uint4 pairs = shared.x[quarter][run];
            x[4 * quarter] = pairs.x;
            x[4 * quarter + 1] = pairs.y;
            x[4 * quarter + 2] = pairs.z;
            x[4 * quarter + 3] = pairs.w;
        }
        const float x_scale = shared.x_scales[run];
        const float2 x_sums = shared.x_sums[run];
        dots.x = rounded_fma(x_scale, dot_run<Q0>(row0, run_in_step, x, x_sums), dots.x);
        dots.y = rounded_fma(x_scale, dot_run<Q1>(row1, run_in_step, x, x_sums), dots.y);
    }
}

// Does the work of block `block` out of the `num_blocks` that share the rows, and returns the
// norm's 1 / RMS. A barrier must come between two calls.
__forceinline__ float run_matvec(const Matvec& args, int block, int num_blocks) {
    Shared& shared = *(Shared*)dynamic_shared();
    // The shuffle tells the compiler that the value is the same for all lanes.
    const int warp = __shfl_sync(FULL_MASK, threadIdx.x / WARP_SIZE, 0);
    const int first_pair = warp * num_blocks + block;
    const int pair_stride = WARPS * num_blocks;

    // No kernel writes the weights, so they can start to load while the previous one still runs.
    auto& ring = shared.buffers[warp];
    Prefetcher prefetcher{first_pair, pair_stride, 0, RowPair(args, first_pair)};
    #pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) {
        prefetcher.fetch_next(args, ring[stage]);
    }
    load_codebook<A>();
    load_codebook<B>();
    load_codebook<C>();
    if (NORM && threadIdx.x < ROW_RUNS) {
        prefetch_l2(args.norm_weight + RUN_VALUES * threadIdx.x);
    }
    const int kv_slot = EPILOGUE == ROPE ? *args.rope.slot_mapping : 0;

    await_previous_kernel();
    allow_next_kernel();
    const float inv_rms = quantize_input(args, shared);

    int stage = 0;
    for (int index = first_pair; index < RowPair::count(args); index += pair_stride) {
        const RowPair pair(args, index);
        float2 dots = make_float2(0.f, 0.f);
        float2 cos_sin = make_float2(0.f, 0.f);
        if (EPILOGUE == ROPE) {
            cos_sin = args.rope.cos_sin[index % (HEAD_DIM / 2)];
        }
        #pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
            cp_async_wait<STAGES - 1>();
            __syncwarp();  // Every lane's chunks of this step have arrived.
            with_formats(pair, [&](auto format0, auto format1) {
                using Q0 = decltype(format0);
                using Q1 = decltype(format1);
                const u8* row0 = (const u8*)ring[stage][0];
                row0 += misalignment<Q0>(step_source<Q0>(args, pair, 0, step));
                const u8* row1 = (const u8*)ring[stage][1];
                row1 += misalignment<Q1>(step_source<Q1>(args, pair, 1, step));
                accumulate_step<Q0, Q1>(dots, shared, row0, row1, step);
            });
            __syncwarp();  // Every lane has left the buffers, so they can be refilled.
            prefetcher.fetch_next(args, ring[stage]);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        dots.x = rounded_mul(warp_sum(dots.x), inv_rms);
        dots.y = rounded_mul(warp_sum(dots.y), inv_rms);
        if (threadIdx.x % WARP_SIZE == 0) {
            float2 result;
            result.x = scale_and_bias(args.matrices[pair.matrix[0]], dots.x, pair.row[0]);
            result.y = scale_and_bias(args.matrices[pair.matrix[1]], dots.y, pair.row[1]);
            write_pair(args, pair, result, cos_sin, kv_slot);
        }
    }
    return inv_rms;
}
