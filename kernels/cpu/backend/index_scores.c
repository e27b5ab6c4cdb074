// An item is a run of keys. It converts a vector's worth of them to float32 at a time, and takes
// every head past those.
#include "cpu/backend/index_scores.h"

#include "cpu/backend/floats.h"

#define ITEM_KEYS 256

// Returns the score of key i in lane i. `keys` is [FLOAT_LANES, head_dim].
static FloatVector score_keys(const IndexScores* args, const float* keys) {
    const int head_dim = args->head_dim;
    FloatVector scores = {0};
    for (int head = 0; head < args->n_head; head++) {
        FloatVector sums[FLOAT_LANES] = {0};
        for (int d = 0; d < head_dim; d += FLOAT_LANES) {
            const FloatVector q = load_floats(args->q + head * head_dim + d);
            UNROLL for (int i = 0; i < FLOAT_LANES; i++) {
                sums[i] = multiply_add(q, load_floats(keys + i * head_dim + d), sums[i]);
            }
        }
        const FloatVector rectified = max_floats(sum_each(sums), repeat_float(0.f));
        scores = multiply_add(repeat_float(args->weights[head]), rectified, scores);
    }
    return scores;
}

static void score_item(const void* item_args, int item) {
    const IndexScores* args = item_args;
    const int end = min_int((item + 1) * ITEM_KEYS, args->num_keys);
    _Alignas(FloatVector) float keys[FLOAT_LANES * MAX_INDEX_DIM];
    for (int first = item * ITEM_KEYS; first < end; first += FLOAT_LANES) {
        const int count = min_int(FLOAT_LANES, end - first);
        for (int i = 0; i < FLOAT_LANES; i++) {
            const uint8_t* key = args->keys[first + min_int(i, count - 1)];  // Spare lanes repeat.
            for (int d = 0; d < args->head_dim; d += FLOAT_LANES) {
                store_floats(keys + i * args->head_dim + d,
                             load_halves(key + d * sizeof(uint16_t)));
            }
        }
        const FloatVector scores = score_keys(args, keys);
        memcpy(args->scores + first, &scores, count * sizeof(float));
    }
}

void index_scores(ThreadPool* pool, const IndexScores* args) {
    parallel_for(pool, ceil_div(args->num_keys, ITEM_KEYS), score_item, args);
}
