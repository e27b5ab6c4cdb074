// The mailbox is pinned memory through which kernels hand jobs to the CPU's cores. Both NVRTC and
// the C compiler read this file.
//
// There is one job at a time, and jobs are numbered from 1. A job goes through these steps:
//
// 1. A kernel writes `job` and the inputs, and then stores the job's number in `posted`.
// 2. For experts, the cores write all hidden values to a result buffer, and then store `gated`.
// 3. The cores write all dot products to the same buffer, and then store `done`.
//
// `gated` and `done` hold the job's number times RESULT_BUFFERS, plus the buffer's index. They only
// grow. Several buffers let jobs go on while a descheduled worker is about to write to an old one.
//
// A kernel that has waited too long withdraws the job, by storing 0 in `posted`, and computes the
// results itself. So a job is *live* while it is posted and not done. The GPU rewrites `job` and
// the inputs only while no job is live. A worker therefore copies what it needs, checks that the
// job is still live, and only then follows any pointer.
#pragma once

enum {
    MAX_JOB_ROWS = 16,    // tokens in a pass
    MAX_JOB_PAIRS = 512,  // pairs of a token and one of its experts
    RESULT_BUFFERS = 4,
};

// The values of `Job::kind`. A *dot* is a row's sum as gemm/matvec.cuh forms it, without the norm's
// factor, the matrix's scale and the bias.
enum {
    // Multiplies up to three matrices by one input.
    //   inputs:  [column]
    //   results: the dots of each matrix's rows, one matrix after the other
    JOB_MATRICES,
    // Runs an expert for each pair. The matrices are gate, up and down, at the pair's addresses.
    //   inputs:  [num_tokens][n_embd]; then, if `has_biases`, [pair][gate or up][n_ff]
    //   results: the hidden values [pair][n_ff]; then the dots of down, [pair][n_embd]
    JOB_EXPERTS,
};

struct JobMatrix {
    const unsigned char* data;  // a host address; only for JOB_MATRICES
    int type;                   // ggml's number for the weight type
    int rows;                   // 0 if the matrix is absent
    int columns;
    int padding;
};

// A token with one of its experts. The pairs of one expert follow each other.
struct JobPair {
    const unsigned char* data[3];  // the host addresses of gate, up and down
    float scales[2];               // of gate and up
    int token;
    int padding;
};

struct Job {
    int kind;
    int num_tokens;
    int num_pairs;
    int has_biases;
    // The GPU computes the rows of down before this one, so their results stay unwritten. It may
    // equal n_embd.
    int first_down_row;
    // The workers leave the job out of their counters. A read from disk may take their CPUs, and
    // says nothing of their rate in the other layers.
    int is_untimed;
    int gate_function;  // This and the limit are the experts' activation; see arithmetic.h.
    float gate_limit;
    struct JobMatrix matrices[3];
    struct JobPair pairs[MAX_JOB_PAIRS];
};

// The inputs follow this struct, and the result buffers follow them. Words with different writers
// lie 128 bytes apart, as the CPU fetches cache lines in pairs.
struct Mailbox {
    long long posted;
    long long passes_ended;  // The workers may sleep once this reaches the passes begun.
    long long input_floats;  // It is set once, as is the next. Both are multiples of 32.
    long long result_floats;
    long long padding_after_posted[12];
    long long gated;
    long long padding_after_gated[15];
    long long done;
    long long padding_after_done[15];
    struct Job job;
    long long padding_after_job[3];
};

#ifdef __cplusplus
static_assert(sizeof(Mailbox) % 128 == 0);
#endif
