// The parallel part of the chunked form, which needs no state. A block finds the ChunkCoefficients
// of a chunk (x), for the value heads of one key head (y).
//
// Chunks are cut from all rows, whatever their sequence. Between rows of different runs the
// coefficients are zero.
#include "delta_net/delta_mma.cuh"

struct Shared {
    PaddedQK qk[CHUNK];
    float dots[2][CHUNK][CHUNK + 4];  // of each row's QUERY or KEY with each row's key
    Gates gates[WARPS][CHUNK];
    int runs[CHUNK];  // the first row of each row's run, or -1 if it is not in a chunked one
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(WARPS == 4 && CHUNK == WARP_SIZE);

// Stores this lane's coefficient as its two FP16 parts.
__forceinline__ void store_split(u16 (&parts)[2][CHUNK], float value) {
    u32 high;
    u32 low;
    split_pair(value, 0.f, high, low);
    parts[HIGH][threadIdx.x % WARP_SIZE] = high;
    parts[LOW][threadIdx.x % WARP_SIZE] = low;
}

// Writes one head's coefficients. The whole warp calls this, and `run` is that of the lane's row.
//
// A lane finds its row's column of the inverse of I + beta * (k k^T below the diagonal), by forward
// substitution. The decays only scale its entries, so they come in afterwards, as running products
// that cannot overflow or cancel.
__forceinline__ void solve_head(const Args& args, Shared& shared, int first_row, int head,
                                int run) {
    const int lane = threadIdx.x % WARP_SIZE;
    Gates* gates = shared.gates[threadIdx.x / WARP_SIZE];
    const Gates lane_gates =
        run >= 0 ? args.gates[(first_row + lane) * VALUE_HEADS + head] : Gates{0.f, 0.f};
    __syncwarp();
    gates[lane] = lane_gates;
    __syncwarp();

    float column[CHUNK];
    float decay_before = 1.f;  // from the chunk's start through the lane's row
    float decay_after = 1.f;   // from after the lane's row through row i
    #pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const bool same_run = shared.runs[i] == run;
        const bool depends = same_run && i >= lane;  // whether row i depends on the lane's row
        const float decay = same_run ? expf(gates[i].log_decay) : 1.f;
        if (i <= lane) {
            decay_before *= decay;
        } else {
            decay_after *= decay;
        }

        float sum = 0.f;
        #pragma unroll
        for (int j = 0; j < i; j++) {
            sum += shared.dots[KEY][i][j] * column[j];
        }
        float entry;
        if (i == lane) {
            entry = 1.f;
        } else if (depends) {
            entry = -gates[i].beta * sum;
        } else {
            entry = 0.f;
        }
        column[i] = entry;

        if (shared.runs[i] < 0) {
            continue;
        }
        ChunkCoefficients& out = args.coefficients[(first_row + i) * VALUE_HEADS + head];
        store_split(out.delta_from_errors,
                    depends ? decay_after * column[i] * lane_gates.beta : 0.f);
        store_split(out.output_from_deltas,
                    depends ? decay_after * shared.dots[QUERY][i][lane] : 0.f);
    }
    if (run < 0) {
        return;
    }
    ChunkCoefficients& out = args.coefficients[(first_row + lane) * VALUE_HEADS + head];
    out.decay_from_start = decay_before;
    out.decay_to_end = decay_after;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_solve(const __grid_constant__ Args args) {
    Shared& shared = *(Shared*)dynamic_shared();
    const int first_row = blockIdx.x * CHUNK;
    const int warp = threadIdx.x / WARP_SIZE;
    const int row = first_row + threadIdx.x % WARP_SIZE;
    const Span span = Span::of_row(args, min(row, args.rows - 1));
    const int run = span.chunked && row < span.tree_begin ? span.begin : -1;
    await_previous_kernel();
    allow_next_kernel();
    if (__ballot_sync(FULL_MASK, run >= 0) == 0) {
        return;
    }

    constexpr int QK_BYTES = sizeof(NormedQK);
    copy_chunk_rows<QK_BYTES>(shared.qk, args.normed_qk + blockIdx.y, KEY_HEADS * QK_BYTES,
                              first_row, 0, args.rows);
    cp_async_commit();
    if (warp == 0) {
        shared.runs[threadIdx.x] = run;
    }
    cp_async_wait<0>();
    __syncthreads();

    // Two warps find q k^T and two find k k^T, for 16 rows each.
    constexpr int PITCH = sizeof(PaddedQK);
    const int which = warp / 2;
    const int warp_row = warp % 2 * 16;
    Accumulators<CHUNK> dots = {};
    const LeftOperand<KEY_DIM> left(shared.qk[warp_row].parts[which][HIGH], PITCH);
    left.multiply<false>(dots, shared.qk[0].parts[KEY][HIGH], PITCH);
    dots.for_each([&](float dot, int i, int j) {
        // Another run's NaN must not get in.
        const bool same_run = shared.runs[warp_row + i] == shared.runs[j];
        shared.dots[which][warp_row + i][j] = same_run ? dot : 0.f;
    });
    __syncthreads();

    for (int i = warp; i < GROUP_HEADS; i += WARPS) {
        solve_head(args, shared, first_row, served_head(blockIdx.y, i), run);
    }
}
