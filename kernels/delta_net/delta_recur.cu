// The recurrent form, for short runs, for trees and for all of KDA. A block takes a slice of a head
// (x) of one sequence (y).
//
// A node continues from its parent's state. That is rebuilt from the records, unless the parent
// came just before.
//
// Parameters: FUSED_INPUTS, which is 0 if delta_inputs has run. Otherwise there is one row, and
// this kernel convolves it. Unless kda_gates has run, it then also projects the row, of N_EMBD
// values, by the beta and alpha matrices. They have the formats A and B.
#include "delta_net/delta_slice.cuh"
#include "delta_net/delta_window.cuh"
#include "quant.cuh"

constexpr int STAGED_ROWS = FUSED_INPUTS ? 1 : 16;

// What the block needs of one row.
struct __align__(16) RowInputs {
    float qk[2][KEY_DIM];  // [QUERY or KEY][dim]
    float v[SLICE_COLUMNS];
    float decays[CHANNEL_DECAY ? KEY_DIM : 4];  // only in KDA
    Gates gates;
};

struct Shared {
    RowInputs rows[STAGED_ROWS];
    // Each warp's share of the dot products for beta and alpha, and of the sum of squares.
    float warp_sums[3][WARPS];
    // The head's rows of beta and alpha, by run, padded against bank conflicts.
    float weights[2][const_max(N_EMBD / RUN_VALUES, 1)][RUN_VALUES + 4];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(WARPS == 4);

// Adds the low 16 bits of a HIGH and a LOW part.
__forceinline__ float join_parts(u32 high, u32 low) {
    return f16_to_f32(high) + f16_to_f32(low);
}

// Returns the log decays of a row and the block's head, in KDA.
__forceinline__ const float* log_decays_of(const Args& args, int row) {
    return args.log_decays + ((size_t)row * VALUE_HEADS + StateSlice::head()) * KEY_DIM;
}

__forceinline__ void store_decays(float* to, const float (&logs)[4]) {
    const float decays[4] = {expf(logs[0]), expf(logs[1]), expf(logs[2]), expf(logs[3])};
    store_float4(to, decays);
}

// Starts to bring what `stage_rows` will read of a row into L2. Eight threads call this together.
// A long run of KDA would otherwise wait for DRAM at every stage.
__forceinline__ void prefetch_row(const Args& args, int row) {
    constexpr int LINE_BYTES = 128;
    const int head = StateSlice::head();
    const int byte = threadIdx.x % 8 * LINE_BYTES;
    if (byte < (int)sizeof(NormedQK)) {
        prefetch_l2((const u8*)&args.normed_qk[row * KEY_HEADS + key_head_of(head)] + byte);
    }
    if (byte < KEY_DIM * (int)sizeof(float)) {
        prefetch_l2((const u8*)log_decays_of(args, row) + byte);
    }
    if (byte == 0) {
        prefetch_l2(args.out + (size_t)row * VALUES + head * VALUE_DIM +
                    StateSlice::block_column());
        prefetch_l2(args.gates + row * VALUE_HEADS + head);
    }
}

// Copies what delta_inputs made for `count` rows to shared memory, with eight threads to a row.
__forceinline__ void stage_rows(const Args& args, Shared& shared, int first_row, int count) {
    constexpr int ROUNDS = KEY_DIM / 32;
    const int head = StateSlice::head();
    const int index = threadIdx.x / 8;
    const int dim = threadIdx.x % 8 * 4;
    if (index >= count) {
        return;
    }
    const int row = first_row + index;

    // Everything is read first, so that the loads overlap.
    const NormedQK& qk = args.normed_qk[row * KEY_HEADS + key_head_of(head)];
    uint2 parts[2][ROUNDS][2];
    #pragma unroll
    for (int which = QUERY; which <= KEY; which++) {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            #pragma unroll
            for (int part = HIGH; part <= LOW; part++) {
                parts[which][round][part] =
                    *(const uint2*)(qk.parts[which][part] + 32 * round + dim);
            }
        }
    }
    float log_decays[ROUNDS][4];
    if (CHANNEL_DECAY) {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            load_float4(log_decays[round], log_decays_of(args, row) + 32 * round + dim);
        }
        prefetch_row(args, min(row + STAGED_ROWS, args.rows - 1));
    }
    float v[4];
    const float* head_v = args.out + (size_t)row * VALUES + head * VALUE_DIM;
    load_float4(v, head_v + StateSlice::block_column() + dim);
    if (dim == 0) {
        shared.rows[index].gates = args.gates[row * VALUE_HEADS + head];
    }

    store_float4(shared.rows[index].v + dim, v);
    if (CHANNEL_DECAY) {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            store_decays(shared.rows[index].decays + 32 * round + dim, log_decays[round]);
        }
    }
    #pragma unroll
    for (int which = QUERY; which <= KEY; which++) {
        #pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const uint2 high = parts[which][round][HIGH];
            const uint2 low = parts[which][round][LOW];
            float joined[4];
            joined[0] = join_parts(high.x, low.x);
            joined[1] = join_parts(high.x >> 16, low.x >> 16);
            joined[2] = join_parts(high.y, low.y);
            joined[3] = join_parts(high.y >> 16, low.y >> 16);
            store_float4(shared.rows[index].qk[which] + 32 * round + dim, joined);
        }
    }
}

// Dequantises the head's row of the beta or alpha matrix into shared memory, times the norm's
// weights. Half the block takes each matrix.
template <class Q>
__forceinline__ void dequantize_gate_row(const Args& args, Shared& shared, int which) {
    const NarrowRow source(which, StateSlice::head());
    const u8* row =
        args.narrow.matrices[source.matrix].data + (size_t)source.row * bytes_of<Q>(N_EMBD);
    for (int run = threadIdx.x % (THREADS / 2); run < N_EMBD / RUN_VALUES; run += THREADS / 2) {
        float weights[RUN_VALUES];
        dequantize_run<Q>(weights, row, run);
        #pragma unroll
        for (int i = 0; i < RUN_VALUES; i += 4) {
            float norm_weights[4] = {1.f, 1.f, 1.f, 1.f};
            if (args.norm_weight) {
                load_float4(norm_weights, args.norm_weight + RUN_VALUES * run + i);
            }
            #pragma unroll
            for (int j = 0; j < 4; j++) {
                weights[i + j] *= norm_weights[j];
            }
            store_float4(shared.weights[which][run] + i, weights + i);
        }
    }
}

// Returns the first of the four channels that this lane convolves. Warps 0, 1 and 2 make q, k and
// v.
__forceinline__ int lane_channel() {
    const int warp = threadIdx.x / WARP_SIZE;
    const int dim = threadIdx.x % WARP_SIZE * 4;
    if (warp <= KEY) {
        return (warp * KEY_HEADS + key_head_of(StateSlice::head())) * KEY_DIM + dim % KEY_DIM;
    }
    const int head_start = FIRST_VALUE_CHANNEL + StateSlice::head() * VALUE_DIM;
    return head_start + StateSlice::block_column() + dim % SLICE_COLUMNS;
}

// Does all that can be done for a lone row while the previous kernel still projects its q, k and v.
__forceinline__ void prepare_lone_row(const Args& args, Shared& shared,
                                      const RecurrentState& state) {
    prefetch_l2(conv_weights_of(args, lane_channel()));
    #pragma unroll
    for (int i = 0; i < CONV_KERNEL - 1; i++) {
        prefetch_l2(state.conv[i] + lane_channel());
    }
    if (CHANNEL_DECAY) {
        return;
    }
    load_codebook<A>();
    load_codebook<B>();
    __syncthreads();
    if (threadIdx.x < THREADS / 2) {
        dequantize_gate_row<A>(args, shared, MATRIX_BETA);
    } else {
        dequantize_gate_row<B>(args, shared, MATRIX_ALPHA);
    }
    __syncthreads();
}

// Makes a lone row's q, k and v in shared memory. The last warp has no part in it.
__forceinline__ void convolve_lone_row(const Args& args, RowInputs& inputs, const Span& span) {
    const int warp = threadIdx.x / WARP_SIZE;
    const int dim = threadIdx.x % WARP_SIZE * 4;
    const ConvWindow window(args, span, 0);
    float values[4];
    if (warp <= KEY) {
        if (window.normed_head(args, values, warp, key_head_of(StateSlice::head()))) {
            store_float4(inputs.qk[warp] + dim, values);
        }
    } else if (warp == 2 && dim < SLICE_COLUMNS) {
        window.convolve(args, values, lane_channel());
        store_float4(inputs.v + dim, values);
    }
}

// Makes a lone row's inputs to KDA in shared memory. A barrier must follow.
__forceinline__ void make_lone_kda_row(const Args& args, RowInputs& inputs, const Span& span) {
    convolve_lone_row(args, inputs, span);
    const int dim = threadIdx.x % WARP_SIZE * 4;
    if (threadIdx.x / WARP_SIZE == WARPS - 1 && dim < KEY_DIM) {
        float log_decays[4];
        load_float4(log_decays, log_decays_of(args, 0) + dim);
        if (dim == 0) {
            inputs.gates = args.gates[StateSlice::head()];
        }
        store_decays(inputs.decays + dim, log_decays);
    }
}

// Makes a lone row's inputs in shared memory. A barrier must follow.
__forceinline__ void make_lone_row(const Args& args, Shared& shared, const Span& span,
                                   float dt_bias, float ssm_a) {
    constexpr int ROUNDS = const_max(ceil_div(N_EMBD, 4 * THREADS), 1);
    constexpr int SUM_SQUARES = 2;  // its index in `warp_sums`
    const int head = StateSlice::head();
    const int warp = threadIdx.x / WARP_SIZE;
    const int dim = threadIdx.x % WARP_SIZE * 4;

    // The loads of x start first, and overlap the convolution.
    float x[ROUNDS][4] = {};
    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int column = 4 * (round * THREADS + threadIdx.x);
        if (column < N_EMBD) {
            load_float4(x[round], args.x + column);
        }
    }

    convolve_lone_row(args, shared.rows[0], span);

    // Project x to beta and alpha. Past the row's end x is zero, so any weights will do.
    float dots[2] = {};
    float sum_squares = 0.f;
    #pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int column = min(4 * (round * THREADS + (int)threadIdx.x), const_max(N_EMBD - 4, 0));
        #pragma unroll
        for (int which = MATRIX_BETA; which <= MATRIX_ALPHA; which++) {
            float weights[4];
            load_float4(weights, shared.weights[which][column / RUN_VALUES] + column % RUN_VALUES);
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                dots[which] += weights[i] * x[round][i];
            }
        }
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            sum_squares += x[round][i] * x[round][i];
        }
    }
    const float sums[3] = {warp_sum(dots[0]), warp_sum(dots[1]), warp_sum(sum_squares)};
    if (dim == 0) {
        #pragma unroll
        for (int i = 0; i < 3; i++) {
            shared.warp_sums[i][warp] = sums[i];
        }
    }
    __syncthreads();
    if (threadIdx.x > 0) {
        return;
    }

    const auto total = [&](int i) {
        const float* by_warp = shared.warp_sums[i];
        return by_warp[0] + by_warp[1] + by_warp[2] + by_warp[3];
    };
    const float mean_square = total(SUM_SQUARES) / const_max(N_EMBD, 1);
    const float inv_rms = args.norm_weight ? rsqrtf(mean_square + args.eps) : 1.f;
    const auto projection = [&](int which) {
        const NarrowRow source(which, head);
        const Matrix& matrix = args.narrow.matrices[source.matrix];
        return scale_and_bias(matrix, total(which) * inv_rms, source.row);
    };
    const float beta_logit = projection(MATRIX_BETA);
    const float dt = projection(MATRIX_ALPHA) + dt_bias;
    shared.rows[0].gates = gates_of(beta_logit, dt, ssm_a);
}

// Applies the delta rule for one row, and writes the row's output. Returns its delta.
__forceinline__ float2 advance(const Args& args, StateSlice& state, const RowInputs& inputs,
                               int row) {
    float q[StateSlice::LANE_DIMS];
    float k[StateSlice::LANE_DIMS];
    #pragma unroll
    for (int i = 0; i < StateSlice::LANE_DIMS; i += 4) {
        load_float4(q + i, inputs.qk[QUERY] + StateSlice::key_dim(i));
        load_float4(k + i, inputs.qk[KEY] + StateSlice::key_dim(i));
    }

    StateSlice::Decays decays;
    if (CHANNEL_DECAY) {
        #pragma unroll
        for (int i = 0; i < StateSlice::LANE_DECAYS; i += 4) {
            load_float4(decays + i, inputs.decays + StateSlice::key_dim(i));
        }
    } else {
        decays[0] = expf(inputs.gates.log_decay);
    }

    state.scale(decays);
    const float2 predicted = state.read(k);
    const float2 v = *(const float2*)(inputs.v + StateSlice::lane_column() % SLICE_COLUMNS);
    const float beta = inputs.gates.beta;
    const float2 delta = make_float2(beta * (v.x - predicted.x), beta * (v.y - predicted.y));
    state.add(k, delta);

    const float2 output = state.read(q);
    float* head_out = args.out + (size_t)row * VALUES + StateSlice::head() * VALUE_DIM;
    float* out = head_out + StateSlice::lane_column();
    if (threadIdx.x % WARP_SIZE < 4) {
        *(float2*)out = output;
    }
    return delta;
}

// Takes a state through a tree's rows, and writes their records. All slices of a head write the
// same keys and decays, so that none waits for another.
struct TreeWalker {
    StateSlice root;                     // the state before the tree
    int node = -1;                       // the node after which the caller's state stands
    StateSlice::Decays log_decays = {};  // summed from the root to that node

    __forceinline__ void visit(const Args& args, const Span& span, StateSlice& state,
                               const RowInputs& inputs, int row) {
        const int head = StateSlice::head();
        const int lane = threadIdx.x % WARP_SIZE;
        const int parent = node_before(args, row, span.node_of(row));
        if (row == span.tree_begin) {
            root = state;
        }
        if (parent != node) {
            state = root;
            if (parent >= 0) {
                StateSlice::load_decays(log_decays, span.records[parent].heads[head].log_decay);
                state.scale_by_exp(log_decays);
            }
            for (int ancestor = parent; ancestor >= 0;
                 ancestor = node_before(args, row, ancestor)) {
                state.add(span.records[ancestor].heads[head], log_decays);
            }
        }

        StateSlice::Decays step;
        StateSlice::load_decays(step,
                                CHANNEL_DECAY ? log_decays_of(args, row) : &inputs.gates.log_decay);
        const float2 delta = advance(args, state, inputs, row);
        node = span.node_of(row);
        #pragma unroll
        for (int i = 0; i < StateSlice::LANE_DECAYS; i++) {
            log_decays[i] = parent < 0 ? step[i] : log_decays[i] + step[i];
        }

        HeadUpdate& update = span.records[node].heads[head];
        #pragma unroll
        for (int i = 0; i < KEY_DIM; i += WARP_SIZE) {
            update.key[i + lane] = inputs.qk[KEY][i + lane];
        }
        if (lane < 4) {
            update.delta[StateSlice::lane_column()] = delta.x;
            update.delta[StateSlice::lane_column() + 1] = delta.y;
        }
        if (CHANNEL_DECAY ? lane % 4 == 0 : lane == 0) {
            #pragma unroll
            for (int i = 0; i < StateSlice::LANE_DECAYS; i++) {
                update.log_decay[StateSlice::key_dim(i)] = log_decays[i];
            }
        }
        __syncwarp();  // The next row may read this record.
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_recur(const __grid_constant__ Args args) {
    Shared& shared = *(Shared*)dynamic_shared();
    const Span span(args, blockIdx.y);
    const int head = StateSlice::head();
    const int begin = span.chunked ? span.tree_begin : span.begin;
    const float dt_bias = args.dt_bias[head];
    const float ssm_a = args.ssm_a[head];
    if (begin < span.end) {
        if (threadIdx.x < KEY_DIM) {
            prefetch_l2(&span.state->ssm[head][threadIdx.x][StateSlice::block_column()]);
        }
        if constexpr (FUSED_INPUTS) {
            prepare_lone_row(args, shared, *span.state);
        }
    }
    await_previous_kernel();
    allow_next_kernel();
    if (begin == span.end) {
        return;
    }

    StateSlice state = {};
    if (!span.fresh || span.chunked) {
        state.load(*span.state);
    } else if (begin == span.tree_begin) {
        state.store(*span.state);  // A fresh sequence with no run must still leave zeros there.
    }

    TreeWalker walker;
    for (int first_row = begin; first_row < span.end; first_row += STAGED_ROWS) {
        const int count = min(STAGED_ROWS, span.end - first_row);
        if constexpr (FUSED_INPUTS && CHANNEL_DECAY) {
            make_lone_kda_row(args, shared.rows[0], span);
        } else if constexpr (FUSED_INPUTS) {
            make_lone_row(args, shared, span, dt_bias, ssm_a);
        } else {
            stage_rows(args, shared, first_row, count);
        }
        __syncthreads();
        #pragma unroll 1
        for (int row = first_row; row < first_row + count; row++) {
            if (row >= span.tree_begin) {
                walker.visit(args, span, state, shared.rows[row - first_row], row);
            } else {
                advance(args, state, shared.rows[row - first_row], row);
            }
            if (row + 1 == span.tree_begin) {
                state.store(*span.state);
            }
        }
        if (FUSED_INPUTS) {
            break;
        }
        __syncthreads();
    }
}
