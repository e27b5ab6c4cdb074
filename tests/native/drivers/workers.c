// Posts and withdraws thousands of random jobs, with more workers than cores, and compares each
// result with a single thread's. An argument replaces the seed.
//
// A timer interrupts each worker at arbitrary instructions. The signal's handler sleeps briefly, or
// *holds* the worker until several more jobs are over. So a job that waits for a worker hangs. A
// worker that is caught in a write is always held, and goes on just before a later job is compared.
#define _GNU_SOURCE
#include "cpu/workers/workers.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cores/arithmetic.h"
#include "cpu/matvec.h"
#include "cpu/workers/pool.h"

enum {
    STALLED_JOBS = 1500,
    PLAIN_JOBS = 30,
    NUM_WORKERS = 7,
    JOB_TIMEOUT_S = 60,

    // One more held worker could leave every result buffer with a hazard.
    MAX_HELD_WORKERS = RESULT_BUFFERS - 1,
    MAX_JOBS_HELD = 3 * RESULT_BUFFERS,
    MAX_RUN_NS = 100000,
    MAX_STALL_NS = 400000,
    POLL_NS = 30000,
    LONGER_THAN_LINGER_NS = 10000000,

    RUN_COLUMNS = 32,
    MAX_COLUMNS = 512,
    MAX_ROWS = 1500,
    MAX_WIDTH = 128,  // of an expert's matrices
    MAX_PAIRS = 40,
    WEIGHT_OFFSETS = 1024,
    INPUT_FLOATS = (MAX_JOB_ROWS + 2 * MAX_PAIRS) * MAX_WIDTH,
    RESULT_FLOATS = 2 * MAX_PAIRS * MAX_WIDTH,
    WEIGHT_ALIGNMENT = 64,
    WEIGHT_BYTES = MAX_ROWS * MAX_COLUMNS * sizeof(float) + WEIGHT_OFFSETS * WEIGHT_ALIGNMENT,
};

enum { F32 = 0, Q4_0 = 2, Q8_0 = 8, IQ4_NL = 20 };

static const int TYPES[] = {F32, Q4_0, Q8_0, IQ4_NL};

static struct Mailbox* mailbox;
static struct WorkerPool* pool;
static unsigned char* weights;
static unsigned seed = 1;

// The poster prepares each job in these.
static struct Job job;
static float inputs[INPUT_FLOATS];
static int num_inputs;
static float expected[RESULT_FLOATS];
static long long job_number;

static long long jobs_over;
static long long releases[NUM_WORKERS];  // Each worker is held until so many jobs are over.
static long long num_held;
static long long num_holds;
static long long stalls_are_over;

static _Thread_local unsigned random_state;
static _Thread_local int worker_index;
static _Thread_local timer_t stall_timer;

static void require(bool condition, const char* failure) {
    if (!condition) {
        fprintf(stderr, "seed %u, job %lld: %s\n", seed, job_number, failure);
        _exit(1);
    }
}

static int random_below(int limit) {
    return rand_r(&random_state) % limit;
}

static bool one_in(int chances) {
    return random_below(chances) == 0;
}

static void sleep_ns(long ns) {
    nanosleep(&(struct timespec){.tv_nsec = ns}, NULL);
}

// Stalling the workers

static void arm_stall_timer(void) {
    const struct itimerspec once = {.it_value.tv_nsec = 1 + random_below(MAX_RUN_NS)};
    timer_settime(stall_timer, 0, &once, NULL);
}

static void hold_worker(int max_held) {
    if (__atomic_add_fetch(&num_held, 1, __ATOMIC_RELAXED) <= max_held) {
        __atomic_add_fetch(&num_holds, 1, __ATOMIC_RELAXED);
        const long long release = load_word(&jobs_over) + 1 + random_below(MAX_JOBS_HELD);
        raise_word(&releases[worker_index], release);
        while (load_word(&jobs_over) < release && !load_word(&stalls_are_over)) {
            sleep_ns(MAX_STALL_NS);
        }
    }
    __atomic_sub_fetch(&num_held, 1, __ATOMIC_RELAXED);
}

static void stall_worker(int signal_number) {
    (void)signal_number;
    const int saved_errno = errno;
    if (load_word(&pool->workers[worker_index].hazard)) {
        hold_worker(MAX_HELD_WORKERS);
    } else if (one_in(16)) {
        hold_worker(1);
    } else {
        sleep_ns(random_below(MAX_STALL_NS));
    }
    arm_stall_timer();
    errno = saved_errno;
}

// The pool's own threads block all signals, so these stand in for them.
static void* serve_with_stalls(void* argument) {
    worker_index = (int)(intptr_t)argument;
    random_state = seed * NUM_WORKERS + worker_index;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    event._sigev_un._tid = (pid_t)syscall(SYS_gettid);
    require(timer_create(CLOCK_MONOTONIC, &event, &stall_timer) == 0, "there is no timer");
    arm_stall_timer();
    workers_serve(pool, worker_index);

    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, NULL);
    timer_delete(stall_timer);
    return NULL;
}

// Making jobs

static void make_weights(void) {
    weights = aligned_alloc(WEIGHT_ALIGNMENT, WEIGHT_BYTES);
    for (int i = 0; i < WEIGHT_BYTES; i++) {
        // These bits keep every FP16 and FP32 number small and finite.
        weights[i] = (unsigned char)(i % 2 ? (random_below(256) & 0x9f) | 0x20 : random_below(256));
    }
}

static const unsigned char* random_weights(void) {
    return weights + random_below(WEIGHT_OFFSETS) * WEIGHT_ALIGNMENT;
}

static int random_type(void) {
    return TYPES[random_below(sizeof TYPES / sizeof *TYPES)];
}

static int random_columns(int limit) {
    return RUN_COLUMNS * (1 + random_below(limit / RUN_COLUMNS));
}

static void make_inputs(int count) {
    num_inputs = count;
    for (int i = 0; i < count; i++) {
        inputs[i] = (random_below(2001) - 1000) / 1000.f;
    }
}

static void multiply(struct JobMatrix matrix, const unsigned char* data, const float* x,
                     float* dots) {
    if (matrix.rows == 0) {
        return;
    }
    void* quantized = aligned_alloc(WEIGHT_ALIGNMENT, input_bytes(matrix.columns));
    const void* input = quantized;
    quantize_input(matrix.type, x, matrix.columns, quantized);
    dot_rows(matrix.type, data, matrix.rows, matrix.columns, &input, 1, dots, matrix.rows);
    free(quantized);
}

static void make_matrices_job(void) {
    // Narrow matrices make the workers spend much of their time on writing results.
    const int columns = one_in(8) ? random_columns(MAX_COLUMNS) : RUN_COLUMNS;
    const int max_rows = one_in(4) ? NUM_WORKERS : MAX_ROWS;
    job.kind = JOB_MATRICES;
    make_inputs(columns);

    float* dots = expected;
    for (int i = 0; i < 3; i++) {
        struct JobMatrix* matrix = &job.matrices[i];
        matrix->data = random_weights();
        matrix->type = random_type();
        matrix->rows = one_in(3) ? 0 : random_below(max_rows);
        matrix->columns = columns;
        multiply(*matrix, matrix->data, inputs, dots);
        dots += matrix->rows;
    }
}

static void expect_pair(int index) {
    const struct JobPair* pair = &job.pairs[index];
    const int n_embd = job.matrices[0].columns;
    const int n_ff = job.matrices[0].rows;
    float values[2][MAX_WIDTH];
    for (int i = 0; i < 2; i++) {
        multiply(job.matrices[i], pair->data[i], inputs + pair->token * n_embd, values[i]);
        for (int row = 0; row < n_ff; row++) {
            const int bias_index = job.num_tokens * n_embd + (2 * index + i) * n_ff + row;
            const float bias = job.has_biases ? inputs[bias_index] : 0.f;
            values[i][row] = scaled_and_biased(values[i][row], pair->scales[i], bias);
        }
    }
    float* hidden = expected + index * n_ff;
    for (int row = 0; row < n_ff; row++) {
        hidden[row] =
            gated_activation(values[0][row], values[1][row], job.gate_function, job.gate_limit);
    }
    float* dots = expected + job.num_pairs * n_ff + index * n_embd;
    multiply(job.matrices[2], pair->data[2], hidden, dots);
}

static void make_experts_job(void) {
    const int n_embd = random_columns(MAX_WIDTH);
    const int n_ff = random_columns(MAX_WIDTH);
    job.kind = JOB_EXPERTS;
    job.gate_function = random_below(GATE_GPT_OSS + 1);
    job.gate_limit = one_in(2) ? 0.f : 7.f;
    job.num_tokens = 1 + random_below(MAX_JOB_ROWS);
    job.num_pairs = one_in(16) ? random_below(MAX_PAIRS + 1) : 1 + random_below(5);
    job.has_biases = one_in(2);
    job.first_down_row = one_in(8) ? n_embd : random_below(n_embd);
    job.matrices[0] = (struct JobMatrix){.type = random_type(), .rows = n_ff, .columns = n_embd};
    job.matrices[1] = (struct JobMatrix){.type = random_type(), .rows = n_ff, .columns = n_embd};
    job.matrices[2] = (struct JobMatrix){.type = random_type(), .rows = n_embd, .columns = n_ff};
    make_inputs(job.num_tokens * n_embd + (job.has_biases ? job.num_pairs * 2 * n_ff : 0));

    const int mean_pairs_per_expert = one_in(4) ? MAX_PAIRS : 2;
    for (int index = 0; index < job.num_pairs; index++) {
        struct JobPair* pair = &job.pairs[index];
        const bool is_new_expert = index == 0 || one_in(mean_pairs_per_expert);
        for (int i = 0; i < 3; i++) {
            pair->data[i] = is_new_expert ? random_weights() : job.pairs[index - 1].data[i];
        }
        pair->scales[0] = 0.5f + random_below(4);
        pair->scales[1] = 0.5f + random_below(4);
        pair->token = random_below(job.num_tokens);
        expect_pair(index);
    }
}

// Playing the GPU

static void post_job(void) {
    const size_t job_bytes = offsetof(struct Job, pairs) + job.num_pairs * sizeof(struct JobPair);
    for (size_t i = 0; i < job_bytes / sizeof(AnyWord64); i++) {
        __atomic_store_n((AnyWord64*)&mailbox->job + i, ((AnyWord64*)&job)[i], __ATOMIC_RELEASE);
    }
    write_shared_floats((float*)(mailbox + 1), inputs, num_inputs);
    job_number += one_in(8) ? 1 + random_below(1000) : 1;
    __atomic_store_n(&mailbox->posted, job_number, __ATOMIC_SEQ_CST);
}

// Waits until `gated` or `done` names the job, and returns its buffer.
static int await_buffer(const long long* word) {
    const time_t deadline = time(NULL) + JOB_TIMEOUT_S;
    while (load_word(word) / RESULT_BUFFERS != job_number) {
        require(time(NULL) < deadline, "the job hangs");
        sleep_ns(POLL_NS);
    }
    return (int)(load_word(word) % RESULT_BUFFERS);
}

// Lets the workers whose hold ends with this job finish their writes.
static void release_workers(void) {
    const long long now_over = __atomic_add_fetch(&jobs_over, 1, __ATOMIC_SEQ_CST);
    for (int i = 0; i < NUM_WORKERS; i++) {
        while (load_word(&releases[i]) == now_over && load_word(&pool->workers[i].hazard)) {
            sleep_ns(POLL_NS);
        }
    }
}

static void compare_results(int buffer, int first, int count) {
    static float results[RESULT_FLOATS];
    const float* shared = (float*)(mailbox + 1) + INPUT_FLOATS + buffer * RESULT_FLOATS;
    read_shared_floats(results, shared + first, count);
    require(memcmp(results, expected + first, count * sizeof(float)) == 0, "a result is wrong");
}

static void check_job(void) {
    if (job.kind == JOB_MATRICES) {
        const int rows = job.matrices[0].rows + job.matrices[1].rows + job.matrices[2].rows;
        const int buffer = await_buffer(&mailbox->done);
        release_workers();
        compare_results(buffer, 0, rows);
        return;
    }
    const int n_embd = job.matrices[0].columns;
    const int hidden_floats = job.num_pairs * job.matrices[0].rows;
    if (one_in(2)) {
        compare_results(await_buffer(&mailbox->gated), 0, hidden_floats);
    }
    const int buffer = await_buffer(&mailbox->done);
    require(load_word(&mailbox->gated) == load_word(&mailbox->done), "`done` came before `gated`");
    release_workers();
    compare_results(buffer, 0, hidden_floats);
    for (int pair = 0; pair < job.num_pairs; pair++) {
        const int first = hidden_floats + pair * n_embd + job.first_down_row;
        compare_results(buffer, first, n_embd - job.first_down_row);
    }
}

static int64_t job_weight_bytes(void) {
    int64_t nbytes = 0;
    for (int i = 0; i < 3; i++) {
        const struct JobMatrix* matrix = &job.matrices[i];
        const int64_t row_size = row_bytes(matrix->type, matrix->columns);
        if (job.kind == JOB_MATRICES) {
            nbytes += matrix->rows * row_size;
            continue;
        }
        // At most this much is read. Pairs of one expert share their pass over its weights.
        nbytes += job.num_pairs * (matrix->rows - (i == 2 ? job.first_down_row : 0)) * row_size;
    }
    return nbytes;
}

// Returns the most bytes that the workers may have counted.
static int64_t post_jobs(int count) {
    int64_t posted_bytes = 0;
    for (int i = 0; i < count; i++) {
        memset(&job, 0, offsetof(struct Job, pairs));
        if (one_in(2)) {
            make_matrices_job();
        } else {
            make_experts_job();
        }
        posted_bytes += job_weight_bytes();

        const int64_t pass = workers_begin_pass(pool);
        post_job();
        if (one_in(4)) {
            sleep_ns(random_below(MAX_RUN_NS));
            replace_word(&mailbox->posted, job_number, 0);
            release_workers();
        } else {
            check_job();
        }
        __atomic_store_n(&mailbox->passes_ended, pass, __ATOMIC_SEQ_CST);
        if (one_in(200)) {
            sleep_ns(LONGER_THAN_LINGER_NS);
        }
    }
    return posted_bytes;
}

static void check_counters(int num_jobs, int64_t posted_bytes) {
    struct WorkerCounters counters;
    workers_read_counters(pool, &counters);
    int64_t counted_bytes = 0;
    for (int type = 0; type < WEIGHT_TYPE_LIMIT; type++) {
        counted_bytes += counters.weight_bytes[type];
    }
    require(counters.jobs > 0 && counters.jobs <= num_jobs, "the count of jobs is wrong");
    require(counted_bytes > 0 && counted_bytes <= posted_bytes, "the count of bytes is wrong");
}

static void create_pool(void) {
    const size_t floats = INPUT_FLOATS + RESULT_BUFFERS * RESULT_FLOATS;
    const size_t nbytes = sizeof(struct Mailbox) + floats * sizeof(float);
    mailbox = aligned_alloc(SHARING_BYTES, nbytes);
    memset(mailbox, 0, nbytes);
    mailbox->input_floats = INPUT_FLOATS;
    mailbox->result_floats = RESULT_FLOATS;
    pool = workers_create(mailbox, NUM_WORKERS);
    require(pool != NULL, "there is no pool");
}

static void destroy_pool(void) {
    workers_destroy(pool);
    free(mailbox);
}

static void test_stalled_workers(void) {
    create_pool();
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = stall_worker}, NULL);
    pthread_t threads[NUM_WORKERS];
    for (intptr_t i = 0; i < NUM_WORKERS; i++) {
        require(pthread_create(&threads[i], NULL, serve_with_stalls, (void*)i) == 0, "no thread");
    }
    const int64_t posted_bytes = post_jobs(STALLED_JOBS);

    raise_word(&stalls_are_over, 1);
    workers_stop(pool);
    for (int i = 0; i < NUM_WORKERS; i++) {
        pthread_join(threads[i], NULL);
    }
    require(num_holds > 0, "no worker was ever held");
    check_counters(STALLED_JOBS, posted_bytes);
    destroy_pool();
}

static void test_the_pools_own_threads(void) {
    create_pool();
    int cpus[NUM_WORKERS];
    for (int i = 0; i < NUM_WORKERS; i++) {
        cpus[i] = i % 2;
    }
    require(workers_start(pool, cpus, false) == 0, "the threads did not start");
    check_counters(PLAIN_JOBS, post_jobs(PLAIN_JOBS));
    destroy_pool();
}

int main(int argc, char** argv) {
    if (argc > 1) {
        seed = (unsigned)atoi(argv[1]);
    }
    random_state = seed;
    prctl(PR_SET_TIMERSLACK, 1);  // By default, every sleep lasts 50 microseconds longer.
    make_weights();
    test_stalled_workers();
    test_the_pools_own_threads();
    free(weights);
    return 0;
}
