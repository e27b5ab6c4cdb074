// Posts thousands of random reads to a reader with three drives, whose calls are late, partial or
// failed. Each slot is allocated for one read, and freed as soon as that has ended. So a sanitizer
// sees any late write. An argument replaces the seed.
#define _GNU_SOURCE
#include "cpu/reader/reader.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu/reader/state.h"

enum {
    NUM_READERS = 6,
    NUM_PASSES = 60,
    NUM_LAYERS = 4,
    TIMEOUT_S = 300,

    NUM_DRIVES = 3,
    NUM_THREADS = 40,  // These make two groups.
    NUM_EXPERTS = 8,
    EXTENTS_PER_EXPERT = 2,
    NUM_EXTENTS = NUM_EXPERTS * EXTENTS_PER_EXPERT,
    EXTENT_BYTES = 5 * READ_ALIGNMENT,
    SLOT_BYTES = EXTENTS_PER_EXPERT * EXTENT_BYTES,
    FILE_BYTES = NUM_EXTENTS * EXTENT_BYTES - 100,
    MAX_MISSES = 6,
};

// This is what the GPU knows of a ticket.
struct Ticket {
    unsigned char* slot;  // or NULL if the ticket is free
    int expert;
    bool is_urgent;
    bool is_dropped;
};

static unsigned long long random_state = 1;
static unsigned char content[FILE_BYTES];
static struct Extent extents[NUM_EXTENTS];
static int first_extents[NUM_EXPERTS + 1];
static int descriptor;
static struct Stamp stamp;

static struct Reader* reader;
static struct ReadQueue* queue;
static struct Ticket tickets[NUM_TICKETS];
static long long num_written;
static bool is_doomed;  // The next incident fails the reader.
static int num_checked;

static void require(bool condition, const char* claim) {
    if (!condition) {
        fprintf(stderr, "It is not true that %s.\n", claim);
        exit(1);
    }
}

// Any thread may call this. It is relaxed, so that it hides no race.
static int random_below(int limit) {
    unsigned long long bits =
        __atomic_add_fetch(&random_state, 0x9E3779B97F4A7C15ull, __ATOMIC_RELAXED);
    bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93ull;
    return (int)((bits >> 33) % limit);
}

static long long read_unreliably(void* context, long long handle, long long target,
                                 long long nbytes, long long file_offset) {
    switch (random_below(16)) {
        case 0:
            return -EIO;
        case 1:
            return -EINTR;
        case 2:
            return 0;
        case 3:
            return read_to_host(context, handle, target, 1, file_offset);
        case 4:
            usleep(random_below(300));
            break;
    }
    return read_to_host(context, handle, target, nbytes, file_offset);
}

static int judge(const struct Incident* incident) {
    if (load_flag(&is_doomed)) {
        return FAIL_READER;
    }
    if (incident->has_new_stamp) {
        reader_trust_stamp(reader, incident->drive, incident->file, &stamp);
    } else if (incident->drive > 0) {
        reader_set_working(reader, incident->drive, false);
    }
    return REPEAT_PIECE;
}

static void make_file(void) {
    for (int i = 0; i < FILE_BYTES; i++) {
        content[i] = random_below(256);
    }
    descriptor = memfd_create("experts", 0);
    struct stat status;
    require(write(descriptor, content, FILE_BYTES) == FILE_BYTES, "the file is written");
    require(fstat(descriptor, &status) == 0, "the file has a status");
    stamp = (struct Stamp){FILE_BYTES, timespec_ns(status.st_mtim), timespec_ns(status.st_ctim)};

    for (int i = 0; i < NUM_EXTENTS; i++) {
        const int offset = i * EXTENT_BYTES;
        extents[i] = (struct Extent){
            .file_offset = offset,
            .nbytes = i + 1 < NUM_EXTENTS ? EXTENT_BYTES : FILE_BYTES - offset,
            .slot_offset = i % EXTENTS_PER_EXPERT * EXTENT_BYTES,
        };
    }
    for (int expert = 0; expert <= NUM_EXPERTS; expert++) {
        first_extents[expert] = expert * EXTENTS_PER_EXPERT;
    }
}

static void write_command(int kind, int ticket) {
    queue->commands[num_written++ % QUEUE_COMMANDS] = (struct ReadCommand){
        .target = (long long)tickets[ticket].slot,
        .expert = tickets[ticket].expert,
        .ticket = ticket,
        .kind = kind,
    };
}

static void start_read(int kind, int ticket) {
    tickets[ticket] = (struct Ticket){
        .slot = calloc(SLOT_BYTES, 1),
        .expert = random_below(NUM_EXPERTS),
        .is_urgent = kind != GUESS_TO_RAM,
    };
    store_word(&queue->ended[ticket], 0);
    write_command(kind, ticket);
}

static void free_ticket(struct Ticket* ticket) {
    free(ticket->slot);
    *ticket = (struct Ticket){0};
}

static void check_bytes(const struct Ticket* ticket) {
    for (int i = first_extents[ticket->expert]; i < first_extents[ticket->expert + 1]; i++) {
        const unsigned char* found = ticket->slot + extents[i].slot_offset;
        require(!memcmp(found, content + extents[i].file_offset, extents[i].nbytes),
                "an expert has the file's bytes");
    }
    num_checked++;
}

// Frees the tickets whose reads have ended. Returns whether an urgent one is still open.
static bool collect_reads(void) {
    bool has_urgent = false;
    for (int i = 0; i < NUM_TICKETS; i++) {
        struct Ticket* ticket = &tickets[i];
        if (ticket->slot && load_word(&queue->ended[i])) {
            if (!ticket->is_dropped && !load_flag(&is_doomed)) {
                check_bytes(ticket);
            }
            free_ticket(ticket);
        }
        has_urgent |= ticket->is_urgent;
    }
    return has_urgent;
}

static void run_layer(void) {
    for (int i = MAX_URGENT_READS; i < NUM_TICKETS; i++) {
        struct Ticket* guess = &tickets[i];
        if (!guess->slot && random_below(8) == 0) {
            start_read(GUESS_TO_RAM, i);
        } else if (guess->slot && !guess->is_dropped && random_below(2)) {
            guess->is_urgent = random_below(2);
            guess->is_dropped = !guess->is_urgent;
            write_command(guess->is_urgent ? HURRY : DROP, i);
        }
    }
    for (int i = random_below(MAX_MISSES); i > 0; i--) {
        start_read(random_below(2) ? READ_TO_RAM : READ_TO_VRAM, i);
    }
    store_word(&queue->posted, num_written);

    if (random_below(4) == 0) {
        store_word(&queue->stalled, 1);
        while (load_word(&queue->stalled)) {
            sched_yield();
        }
        require(!collect_reads(), "a stalled stream waits for all urgent reads");
    }
    while (collect_reads()) {
        sched_yield();
    }
}

static void free_all_tickets(void) {
    for (int i = 0; i < NUM_TICKETS; i++) {
        free_ticket(&tickets[i]);
    }
    num_written = 0;
}

// Returns false if the reader has failed.
static bool run_pass(void) {
    for (int drive = 0; drive < NUM_DRIVES; drive++) {
        const int piece_bytes = (1 + random_below(6)) * READ_ALIGNMENT;
        reader_tune_drive(reader, drive, piece_bytes, 1 + random_below(32));
        reader_set_working(reader, drive, true);
    }
    reader_begin_pass(reader);
    for (int layer = 0; layer < NUM_LAYERS; layer++) {
        run_layer();
    }
    bool is_sound = reader_end_pass(reader);
    if (random_below(8) == 0) {
        is_sound = reader_settle(reader);
        free_all_tickets();
    }

    struct ReaderTotals totals;
    struct DriveTotals drive_totals;
    reader_read_drive_totals(reader, 0, &drive_totals);
    reader_read_totals(reader, &totals);
    require(totals.urgent_ns <= totals.busy_ns, "urgent time is busy time");
    require(drive_totals.nbytes <= totals.nbytes, "a drive's bytes count in the total");
    return is_sound;
}

// The reader stops with guesses open.
static void run_reader(bool should_fail) {
    static const double drive_gb_s[NUM_DRIVES] = {2, 1, 3};
    struct Source sources[NUM_DRIVES];
    for (int drive = 0; drive < NUM_DRIVES; drive++) {
        sources[drive] = (struct Source){descriptor, {descriptor, descriptor}, {0}};
    }
    queue = calloc(1, sizeof *queue);
    reader = reader_create(&(struct ReaderSetup){
        .queue = queue,
        .extents = extents,
        .first_extents = first_extents,
        .sources = sources,
        .drive_gb_s = drive_gb_s,
        .num_experts = NUM_EXPERTS,
        .num_files = 1,
        .num_drives = NUM_DRIVES,
        .num_threads = NUM_THREADS,
        .routes = {{read_unreliably, NULL}, {read_to_host, NULL}},
        .judge = judge,
    });
    const int poller_cpu = sched_getcpu();
    require(reader && reader_start(reader, &poller_cpu, 1) == 0, "the reader starts");

    for (int pass = 0; pass < NUM_PASSES; pass++) {
        require(run_pass(), "the reader recovers from every incident");
    }
    if (should_fail) {
        store_flag(&is_doomed, true);
        while (run_pass()) {
        }
        require(!run_pass(), "a failure lasts");
    }
    reader_stop(reader);
    for (int i = 0; i < NUM_TICKETS; i++) {
        require(!tickets[i].slot || queue->ended[i], "every read ends");
    }
    free_all_tickets();
    reader_destroy(reader);
    free(queue);
    store_flag(&is_doomed, false);
}

int main(int argc, char** argv) {
    alarm(TIMEOUT_S);
    if (argc > 1) {
        random_state = strtoull(argv[1], NULL, 10);
    }
    make_file();
    for (int i = 0; i < NUM_READERS; i++) {
        run_reader(i % 2);
    }
    require(num_checked > NUM_READERS * NUM_PASSES * NUM_LAYERS, "many experts were compared");
    close(descriptor);
    return 0;
}
