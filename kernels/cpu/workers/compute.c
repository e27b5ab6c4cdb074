#include "cpu/workers/compute.h"

#include <string.h>

#include "cores/arithmetic.h"
#include "cpu/matvec.h"
#include "cpu/workers/results.h"

// A piece is consecutive rows of one matrix or one expert.
struct Piece {
    int owner;      // the index of the matrix or the expert
    int first_row;  // within its matrix
    int num_rows;
};

// Returns as many of the phase's rows from `row` to `end_row` as belong to one matrix or expert.
static struct Piece find_piece(const struct JobCopy* copy, enum Phase phase, int row, int end_row) {
    struct Piece piece = {.first_row = row};
    int matrix_rows;
    if (phase == MATRICES_PHASE) {
        while (piece.first_row >= copy->job.matrices[piece.owner].rows) {
            piece.first_row -= copy->job.matrices[piece.owner].rows;
            piece.owner++;
        }
        matrix_rows = copy->job.matrices[piece.owner].rows;
    } else {
        const int skipped_rows = phase == DOWN_PHASE ? copy->job.first_down_row : 0;
        matrix_rows = phase == DOWN_PHASE ? copy->n_embd : copy->n_ff;
        piece.owner = row / (matrix_rows - skipped_rows);
        piece.first_row = skipped_rows + row % (matrix_rows - skipped_rows);
    }
    const int rows_left = matrix_rows - piece.first_row;
    piece.num_rows = end_row - row < rows_left ? end_row - row : rows_left;
    return piece;
}

void forget_inputs(struct Worker* worker) {
    memset(worker->slot_sources, 0, sizeof worker->slot_sources);
}

// Returns floats of the mailbox in quantised form. Within a phase, all callers must give a slot the
// same type, and all slots the same `slot_bytes`.
static const void* quantized(struct Worker* worker, int slot, size_t slot_bytes, int type,
                             const float* source, int columns) {
    void* input = worker->slots + slot * slot_bytes;
    if (worker->slot_sources[slot] != source) {
        read_shared_words(worker->unquantized, source, columns * sizeof(float));
        quantize_input(type, worker->unquantized, columns, input);
        worker->slot_sources[slot] = source;
    }
    return input;
}

static void add_cost(struct RowsCost* cost, const struct JobCopy* copy, int matrix, int num_rows) {
    const long long now_ns = monotonic_ns();
    cost->weight_bytes[matrix] += num_rows * copy->row_bytes[matrix];
    cost->busy_ns[matrix] += now_ns - cost->clock_ns;
    cost->clock_ns = now_ns;
}

static bool compute_matrix_piece(struct Worker* worker, struct Piece piece, struct RowsCost* cost) {
    const struct JobCopy* copy = &worker->copy;
    const struct JobMatrix* matrices = copy->job.matrices;
    const struct JobMatrix* matrix = &matrices[piece.owner];

    // Matrices that are alike share the slot of the first of them.
    int slot = 0;
    while (matrices[slot].type != matrix->type || matrices[slot].columns != matrix->columns) {
        slot++;
    }
    const void* input = quantized(worker, slot, input_bytes(MAX_JOB_COLUMNS), matrix->type,
                                  mailbox_inputs(worker->pool->mailbox), matrix->columns);
    const uint8_t* rows = matrix->data + piece.first_row * copy->row_bytes[piece.owner];
    dot_rows(matrix->type, rows, piece.num_rows, matrix->columns, &input, 1, worker->dots,
             piece.num_rows);
    add_cost(cost, copy, piece.owner, piece.num_rows);

    size_t offset = piece.first_row;
    for (int i = 0; i < piece.owner; i++) {
        offset += matrices[i].rows;
    }
    return write_results(worker, worker->dots, 1, piece.num_rows, offset, 0);
}

static int count_pairs(const struct JobCopy* copy, int expert) {
    return copy->first_pairs[expert + 1] - copy->first_pairs[expert];
}

static const uint8_t* expert_rows(const struct JobCopy* copy, int matrix, struct Piece piece) {
    const struct JobPair* pair = &copy->job.pairs[copy->first_pairs[piece.owner]];
    return pair->data[matrix] + piece.first_row * copy->row_bytes[matrix];
}

// Multiplies a piece of gate or up by the token of each of its expert's pairs.
static void multiply_by_tokens(struct Worker* worker, int matrix, struct Piece piece, float* dots) {
    const struct JobCopy* copy = &worker->copy;
    const struct JobPair* pairs = &copy->job.pairs[copy->first_pairs[piece.owner]];
    const int num_pairs = count_pairs(copy, piece.owner);
    const int type = copy->job.matrices[matrix].type;
    const int first_slot = type == copy->job.matrices[GATE_MATRIX].type ? 0 : MAX_JOB_ROWS;
    const size_t slot_bytes = input_bytes(copy->n_embd);

    const void* inputs[MAX_JOB_ROWS];
    for (int i = 0; i < num_pairs; i++) {
        const int token = pairs[i].token;
        const float* source = mailbox_inputs(worker->pool->mailbox) + token * copy->n_embd;
        inputs[i] = quantized(worker, first_slot + token, slot_bytes, type, source, copy->n_embd);
    }
    dot_rows(type, expert_rows(copy, matrix, piece), piece.num_rows, copy->n_embd, inputs,
             num_pairs, dots, piece.num_rows);
}

// Applies a pair's scale and biases for gate or up to its dots.
static void scale_and_bias(const struct Worker* worker, int pair, int matrix, struct Piece piece,
                           float* dots) {
    const struct JobCopy* copy = &worker->copy;
    float biases[MAX_PIECE_ROWS];
    if (copy->job.has_biases) {
        const float* all_biases =
            mailbox_inputs(worker->pool->mailbox) + copy->job.num_tokens * copy->n_embd;
        const float* pair_biases = all_biases + (2 * pair + matrix) * copy->n_ff;
        read_shared_floats(biases, pair_biases + piece.first_row, piece.num_rows);
    } else {
        memset(biases, 0, piece.num_rows * sizeof(float));
    }
    const float scale = copy->job.pairs[pair].scales[matrix];
    for (int row = 0; row < piece.num_rows; row++) {
        dots[row] = scaled_and_biased(dots[row], scale, biases[row]);
    }
}

static bool compute_hidden_piece(struct Worker* worker, struct Piece piece, struct RowsCost* cost) {
    const struct JobCopy* copy = &worker->copy;
    const int first_pair = copy->first_pairs[piece.owner];
    const int num_pairs = count_pairs(copy, piece.owner);

    multiply_by_tokens(worker, GATE_MATRIX, piece, worker->dots);
    add_cost(cost, copy, GATE_MATRIX, piece.num_rows);
    multiply_by_tokens(worker, UP_MATRIX, piece, worker->up_dots);

    for (int i = 0; i < num_pairs; i++) {
        const int start = i * piece.num_rows;
        scale_and_bias(worker, first_pair + i, GATE_MATRIX, piece, worker->dots + start);
        scale_and_bias(worker, first_pair + i, UP_MATRIX, piece, worker->up_dots + start);
    }
    const int function = copy->job.gate_function;
    const float limit = copy->job.gate_limit;
    for (int i = 0; i < num_pairs * piece.num_rows; i++) {
        worker->dots[i] = gated_activation(worker->dots[i], worker->up_dots[i], function, limit);
    }
    add_cost(cost, copy, UP_MATRIX, piece.num_rows);

    const size_t offset = first_pair * copy->n_ff + piece.first_row;
    return write_results(worker, worker->dots, num_pairs, piece.num_rows, offset, copy->n_ff);
}

static bool compute_down_piece(struct Worker* worker, struct Piece piece, struct RowsCost* cost) {
    const struct JobCopy* copy = &worker->copy;
    const int first_pair = copy->first_pairs[piece.owner];
    const int num_pairs = count_pairs(copy, piece.owner);
    const int type = copy->job.matrices[DOWN_MATRIX].type;
    const size_t slot_bytes = input_bytes(copy->n_ff);
    const float* hidden = job_results(worker);
    if (!hidden) {
        return false;
    }

    const void* inputs[MAX_JOB_ROWS];
    for (int i = 0; i < num_pairs; i++) {
        const int pair = first_pair + i;
        const float* source = hidden + pair * copy->n_ff;
        inputs[i] = quantized(worker, pair % INPUT_SLOTS, slot_bytes, type, source, copy->n_ff);
    }
    dot_rows(type, expert_rows(copy, DOWN_MATRIX, piece), piece.num_rows, copy->n_ff, inputs,
             num_pairs, worker->dots, piece.num_rows);
    add_cost(cost, copy, DOWN_MATRIX, piece.num_rows);

    const size_t hidden_floats = copy->job.num_pairs * copy->n_ff;
    const size_t offset = hidden_floats + first_pair * copy->n_embd + piece.first_row;
    return write_results(worker, worker->dots, num_pairs, piece.num_rows, offset, copy->n_embd);
}

static bool compute_piece(struct Worker* worker, enum Phase phase, struct Piece piece,
                          struct RowsCost* cost) {
    switch (phase) {
        case MATRICES_PHASE:
            return compute_matrix_piece(worker, piece, cost);
        case GATE_UP_PHASE:
            return compute_hidden_piece(worker, piece, cost);
        default:
            return compute_down_piece(worker, piece, cost);
    }
}

bool compute_chunk(struct Worker* worker, enum Phase phase, struct Chunk chunk,
                   struct RowsCost* cost) {
    int row = chunk.first_row;
    while (row < chunk.end_row) {
        struct Piece piece = find_piece(&worker->copy, phase, row, chunk.end_row);
        if (piece.num_rows > MAX_PIECE_ROWS) {
            piece.num_rows = MAX_PIECE_ROWS;
        }
        if (!compute_piece(worker, phase, piece, cost)) {
            return false;
        }
        row += piece.num_rows;
    }
    return true;
}

struct WeightSpan leading_down_weights(const struct JobCopy* copy, struct Chunk rows) {
    if (rows.first_row == rows.end_row) {
        return (struct WeightSpan){0};
    }
    const struct Piece piece = find_piece(copy, DOWN_PHASE, rows.first_row, rows.end_row);
    return (struct WeightSpan){
        .data = expert_rows(copy, DOWN_MATRIX, piece),
        .nbytes = piece.num_rows * copy->row_bytes[DOWN_MATRIX],
    };
}
