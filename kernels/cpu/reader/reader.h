// The reader is the native threads that serve a read queue (disk/read_queue.h).
//
// One thread, the *poller*, watches the queue during a pass. A read is cut into *pieces*, and each
// piece is one blocking call on one of the reading threads. A *drive* holds one copy of the model's
// files, and its *depth* is the most pieces that it has in flight.
//
// | File       | Job                                                                  |
// |------------|----------------------------------------------------------------------|
// | reader.c   | Makes a reader, and serves the calls below                           |
// | threads.c  | Starts, wakes and stops the threads, and has their loops             |
// | reads.c    | Takes commands, and keeps the open reads in order until they end     |
// | dispatch.c | Cuts the next pieces, and gives each to a drive and a thread         |
// | piece.c    | Reads a piece, and checks that its file did not change meanwhile     |
// | routes.c   | Calls pread or cuFileRead                                            |
#pragma once
#include <stdbool.h>

#include "cpu/reader/routes.h"
#include "disk/read_queue.h"

enum { RAM_ROUTE, VRAM_ROUTE, ROUTE_COUNT };

enum { MAX_READING_THREADS = 128 };

// Maps a run of bytes in a file to a slot. Both offsets are aligned, and it is not empty.
struct Extent {
    long long file;
    long long file_offset;
    long long nbytes;
    long long slot_offset;
};

// Every write to a file changes this.
struct Stamp {
    long long size;
    long long mtime_ns;
    long long ctime_ns;
};

// This is one drive's copy of one file.
struct Source {
    long long descriptor;
    long long handles[ROUTE_COUNT];
    struct Stamp trusted_stamp;  // While the file has this stamp, its content is right.
};

// Describes a piece that failed, was short, or left its file with another stamp than was trusted
// when it began.
struct Incident {
    int drive;
    int file;
    int route;
    int num_repeats;  // of this piece so far
    long long nbytes;
    long long result;  // the bytes read, or the route's error code negated
    bool has_new_stamp;
};

enum Verdict {
    FAIL_READER,   // All open and later reads end at once.
    REPEAT_PIECE,  // It goes to whichever working drive is best by then.
    ACCEPT_PIECE,
};

// All that this points to must stay alive until the reader has stopped.
struct ReaderSetup {
    struct ReadQueue* queue;
    const struct Extent* extents;
    const int* first_extents;  // of each expert; the last entry is the number of extents
    struct Source* sources;    // [drive][file]
    const double* drive_gb_s;
    int num_experts;
    int num_files;
    int num_drives;
    int num_threads;
    struct Route routes[ROUTE_COUNT];  // The route to VRAM may have no function.
    // Returns a Verdict. Reading threads call it with no lock held, several at a time.
    int (*judge)(const struct Incident* incident);
};

struct ReaderTotals {
    long long nbytes;
    long long busy_ns;    // while any read was open
    long long urgent_ns;  // while an urgent read was open
};

// These count only while the drive has an urgent piece in flight.
struct DriveTotals {
    long long nbytes;
    long long busy_ns;
};

struct Reader;

// Makes a reader without threads. Each drive must be tuned before the first pass. Returns NULL if
// memory is short.
struct Reader* reader_create(const struct ReaderSetup* setup);

// Starts the threads, and holds the poller to its CPUs if there are any. Returns 0, or an errno
// value once it has stopped those that did start.
int reader_start(struct Reader* reader, const int* poller_cpus, int num_poller_cpus);

void reader_begin_pass(struct Reader* reader);

// Takes the remaining commands, and lets the poller sleep. Returns false if the reader has failed.
bool reader_end_pass(struct Reader* reader);

// Ends the pass, drops all guesses, waits for every read to end, and fills the queue with zeros.
// Returns false if the reader has failed.
bool reader_settle(struct Reader* reader);

// These three apply to the pieces that start from now on. One drive must always be working.
void reader_tune_drive(struct Reader* reader, int drive, long long piece_bytes, int depth);
void reader_set_working(struct Reader* reader, int drive, bool is_working);
void reader_trust_stamp(struct Reader* reader, int drive, int file, const struct Stamp* stamp);

void reader_read_totals(struct Reader* reader, struct ReaderTotals* totals);
void reader_read_drive_totals(struct Reader* reader, int drive, struct DriveTotals* totals);

// Fails the reader, and joins the threads once their pieces have ended. It does nothing the second
// time, or in a forked child.
void reader_stop(struct Reader* reader);

// Stops the reader, and frees it.
void reader_destroy(struct Reader* reader);
