// Runs a few tokens' experts after cache_admit.cu, so each is cached, missed, being read or on the
// cores. A block takes consecutive rows (x) of one pair (y).
//
// The launch for gate and up does all the fetching, so that the link never waits for the cores. All
// misses load at once, and hits compute meanwhile.
//
// If the model has experts on disk, that launch has one more row of blocks, for the write-backs. It
// is also launched a second time, once the stream has waited for any stalled reads. That launch
// does only what the first gave up on, which is usually nothing.
//
// If the cores take part, one more row of blocks waits for their results. It is the last, so that
// its blocks cannot keep others from starting.
//
// Parameters: those of matvec.cuh.
#include "cores/handoff.cuh"
#include "disk/disk_link.cuh"
#include "moe/expert_matvec.cuh"

struct Args {
    ExpertMatvec experts;
    CoreLink link;
    DiskLink disk;
    const ExpertLocation* all_locations;  // of all layers
    u8* borrowed;  // scratch for the borrowed rows of down; see cores/post_experts.cuh
    int num_pairs;
    int n_embd;
    int down_row_bytes;
    int is_second_launch;
};

// Returns where the slot of one of the cores' experts would start, if its borrowed rows lay in one.
__forceinline__ u8* borrowed_slot(const Args& args, const ExpertLocation& location) {
    u8* rows = args.borrowed + (location.status - ON_CORES) * args.link.handoff->borrowed_pitch;
    return rows - location.offsets[MATRIX_DOWN];
}

// Copies rows of one of an expert's matrices from its host slot.
__forceinline__ void fetch_rows(const Args& args, const ExpertLocation& location, u8* slot,
                                int which, RowRange rows, int row_bytes) {
    const int start = location.offsets[which];
    copy_slot_bytes(host_slot_data(args.experts.table, location), slot,
                    start + rows.begin * row_bytes, start + rows.end * row_bytes);
}

// Copies the block's part of the first rows of down, which are the last bytes that it fetches.
__forceinline__ void fetch_down(const Args& args, const ExpertLocation& location, u8* slot,
                                int num_rows) {
    const RowRange rows = block_rows(num_rows);
    if (rows.size() == 0) {
        return;
    }
    fetch_rows(args, location, slot, MATRIX_DOWN, rows, args.down_row_bytes);
    const bool times_link = args.link.handoff && location.status >= MISSED;  // A read would not.
    if (times_link && threadIdx.x == 0) {
        atomicMax(&args.link.handoff->fetched_ns, clock_ns());
    }
}

__forceinline__ bool is_first_with_its_expert(const int* topk_ids, int pair) {
    bool is_repeat = false;
    for (int other = threadIdx.x; other < pair; other += THREADS) {
        is_repeat |= topk_ids[other] == topk_ids[pair];
    }
    return __syncthreads_count(is_repeat) == 0;
}

// Does a block's work on gate and up. Only a miss's first pair fetches it. A block cannot wait for
// another, so that pair also runs the expert's later pairs.
__forceinline__ void run_gate_and_up(const Args& args, int pair) {
    const ExpertMatvec& experts = args.experts;
    const int expert = experts.topk_ids[pair];
    const ExpertLocation& location = experts.table.locations[expert];
    const int status = location.status;
    const bool is_reading = status < CACHED;
    if (args.is_second_launch && !is_reading) {
        return;
    }
    if (status != CACHED && !is_first_with_its_expert(experts.topk_ids, pair)) {
        return;
    }
    if (status >= ON_CORES) {
        fetch_down(args, location, borrowed_slot(args, location),
                   args.link.handoff->first_down_row);
        return;
    }

    if (is_reading && !await_read(args.disk, ticket_of(status))) {
        return;
    }

    // A read that has no slot in RAM went straight to VRAM.
    const bool fetches = status != CACHED && location.host_slot >= 0;
    u8* slot = slot_data(experts.table, location);
    const RowRange rows = block_rows(experts.matrices[0].rows);
    if (fetches) {
        fetch_rows(args, location, slot, MATRIX_GATE, rows, bytes_of<A>(COLUMNS));
        fetch_rows(args, location, slot, MATRIX_UP, rows, bytes_of<B>(COLUMNS));
    }
    const int end_pair = status == CACHED ? pair + 1 : args.num_pairs;
    #pragma unroll 1
    for (; pair < end_pair; pair++) {
        if (experts.topk_ids[pair] == expert) {
            __syncthreads();
            run_pair(experts, pair, slot, rows);
        }
    }
    if (fetches) {
        fetch_down(args, location, slot, args.n_embd);
    }
}

// Copies this block's part of each expert that disk/ram_cache.cuh has given a slot in RAM.
__forceinline__ void write_back(const Args& args) {
    const ExpertTable& table = args.experts.table;
    const RowRange pages = block_rows(table.slot_bytes / SLOT_ALIGNMENT);
    for (int i = 0; i < args.disk.notes->num_write_backs; i++) {
        const ExpertLocation& location = args.all_locations[args.disk.notes->write_backs[i]];
        copy_slot_bytes(slot_data(table, location), host_slot_data(table, location),
                        pages.begin * SLOT_ALIGNMENT, pages.end * SLOT_ALIGNMENT);
    }
}

// Does a block's work on down.
__forceinline__ void run_down(const Args& args, int pair) {
    const ExpertMatvec& experts = args.experts;
    const ExpertLocation& location = experts.table.locations[experts.topk_ids[pair]];
    if (location.status != CACHED) {
        await_previous_kernel();  // It fetches these weights.
    }
    const bool is_borrowed = location.status >= ON_CORES;
    const u8* slot =
        is_borrowed ? borrowed_slot(args, location) : slot_data(experts.table, location);
    const RowRange rows = block_rows(is_borrowed ? args.link.handoff->first_down_row : args.n_embd);
    if (is_borrowed && rows.size() == 0) {
        return;
    }
    run_pair(experts, pair, slot, rows);
}

// Takes this block's rows of all the cores' pairs from the mailbox, or else computes them.
__forceinline__ void collect(const Args& args) {
    const ExpertMatvec& experts = args.experts;
    Handoff& handoff = *args.link.handoff;
    const bool keeps_totals = !GATED && blockIdx.x == 0 && threadIdx.x == 0;
    if (keeps_totals && handoff.layer_link_bytes > 0) {
        handoff.totals.link_bytes += handoff.layer_link_bytes;
        handoff.totals.link_ns += handoff.fetched_ns - handoff.started_ns;
    }
    const int num_pairs = handoff.num_pairs;
    if (num_pairs == 0) {
        return;
    }

    const int matrix_rows = experts.matrices[0].rows;
    const RowRange core_rows = {GATED ? 0 : handoff.first_down_row, matrix_rows};
    const RowRange rows = core_rows.part(blockIdx.x, gridDim.x);
    const Mailbox* mailbox = args.link.mailbox;
    const float* results = await_results(args.link, GATED ? &mailbox->gated : &mailbox->done);
    if (!results) {  // The cores are late, so the block reads the weights straight from RAM.
        #pragma unroll 1
        for (int i = 0; i < num_pairs; i++) {
            const int pair = handoff.pairs[i];
            const ExpertLocation& location = experts.table.locations[experts.topk_ids[pair]];
            __syncthreads();
            run_pair(experts, pair, host_slot_data(experts.table, location), rows);
        }
        return;
    }
    if (keeps_totals) {
        handoff.totals.core_expert_bytes += handoff.layer_core_bytes;
    }

    // The dots of down follow the hidden values.
    const float* values = GATED ? results : results + num_pairs * COLUMNS;
    const auto source = [&](int i) {
        return values + i / rows.size() * matrix_rows + rows.begin + i % rows.size();
    };
    const auto store = [&](int i, float value) {
        const int pair = handoff.pairs[i / rows.size()];
        const int row = rows.begin + i % rows.size();
        if (!GATED) {
            const Matrix down = matrix_of(experts.matrices[0], experts.topk_ids[pair], nullptr);
            value = scale_and_bias(down, value, row);
        }
        experts.out[pair * matrix_rows + row] = value;
    };
    read_results(num_pairs * rows.size(), source, store);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    fetching_matvec(const __grid_constant__ Args args) {
    const bool is_collector = args.link.handoff && blockIdx.y == gridDim.y - 1;
    // The launch for down follows that for gate and up, which has waited here. So it may read what
    // cache_admit.cu wrote at once.
    if (GATED || is_collector) {
        await_previous_kernel();
    }
    if (is_collector) {
        allow_next_kernel();
        collect(args);
    } else if (!GATED) {
        run_down(args, blockIdx.y);
    } else if (blockIdx.y == args.num_pairs) {
        write_back(args);
    } else if (!args.is_second_launch || args.disk.notes->has_stalled) {
        run_gate_and_up(args, blockIdx.y);
    }
}
