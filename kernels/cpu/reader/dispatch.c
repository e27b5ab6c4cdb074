#include "cpu/reader/dispatch.h"

#include <math.h>

#include "cpu/reader/reads.h"

enum { NO_DRIVE = -1 };

// Returns the size of a read's next piece, such that the rest of its extent is cut evenly.
static long long next_piece_bytes(const struct Read* read, const struct Drive* drive) {
    const long long bytes_left = read->extent->nbytes - read->extent_offset;
    const long long num_pieces = (bytes_left + drive->piece_bytes - 1) / drive->piece_bytes;
    if (num_pieces == 1) {
        return bytes_left;
    }
    const long long blocks_left = (bytes_left + READ_ALIGNMENT - 1) / READ_ALIGNMENT;
    return (blocks_left + num_pieces - 1) / num_pieces * READ_ALIGNMENT;
}

// Returns the time in which a drive would read its pieces in flight and so many more bytes.
static double finish_ns(const struct Reader* reader, int drive, long long nbytes) {
    return (reader->drives[drive].bytes_in_flight + nbytes) / reader->setup.drive_gb_s[drive];
}

// Returns the drive with room that would finish a backlog's next piece first. It returns none if
// the drives without room would finish the whole backlog sooner, so that a slow drive gets only
// what it can read in time.
static int choose_drive(const struct Reader* reader, const struct Backlog* backlog) {
    const struct Read* read = TAILQ_FIRST(&backlog->reads);
    int best_drive = NO_DRIVE;
    double best_ns = INFINITY;
    long long full_drives_bytes = backlog->nbytes;
    double full_drives_gb_s = 0;
    for (int i = 0; i < reader->setup.num_drives; i++) {
        const struct Drive* drive = &reader->drives[i];
        if (!drive->is_working) {
            continue;
        }
        const int depth = read->is_urgent ? drive->depth : (drive->depth + 1) / 2;
        if (drive->pieces_in_flight >= depth) {
            full_drives_bytes += drive->bytes_in_flight;
            full_drives_gb_s += reader->setup.drive_gb_s[i];
            continue;
        }
        const double drive_ns = finish_ns(reader, i, next_piece_bytes(read, drive));
        if (drive_ns < best_ns) {
            best_drive = i;
            best_ns = drive_ns;
        }
    }
    const bool should_wait = full_drives_gb_s > 0 && full_drives_bytes / full_drives_gb_s < best_ns;
    return should_wait ? NO_DRIVE : best_drive;
}

static void enter_drive(struct Reader* reader, struct Piece* piece, int index) {
    struct Drive* drive = &reader->drives[index];
    piece->drive = index;
    piece->trusted_stamp = find_source(reader, index, piece->span.file)->trusted_stamp;
    drive->pieces_in_flight++;
    drive->bytes_in_flight += piece->span.nbytes;
    if (piece->is_urgent) {
        count_opened(&drive->urgent_pieces);
    }
}

static void leave_drive(struct Reader* reader, const struct Piece* piece) {
    struct Drive* drive = &reader->drives[piece->drive];
    drive->pieces_in_flight--;
    drive->bytes_in_flight -= piece->span.nbytes;
    if (piece->is_urgent) {
        count_closed(&drive->urgent_pieces);
    }
}

static struct Piece cut_piece(struct Reader* reader, struct Read* read, int drive) {
    struct Piece piece = {.read = read, .route = read->route, .is_urgent = read->is_urgent};
    piece.span = (struct Extent){
        .file = read->extent->file,
        .file_offset = read->extent->file_offset + read->extent_offset,
        .nbytes = next_piece_bytes(read, &reader->drives[drive]),
        .slot_offset = read->target + read->extent->slot_offset + read->extent_offset,
    };
    advance_read(reader, read, piece.span.nbytes);
    enter_drive(reader, &piece, drive);
    return piece;
}

struct Wakeups dispatch_pieces(struct Reader* reader) {
    struct Wakeups wakeups = {0};
    while (reader->num_idle > 0) {
        const bool has_urgent = reader->urgent_backlog.nbytes > 0;
        struct Backlog* backlog = has_urgent ? &reader->urgent_backlog : &reader->guess_backlog;
        const int drive = backlog->nbytes > 0 ? choose_drive(reader, backlog) : NO_DRIVE;
        if (drive == NO_DRIVE) {
            break;
        }
        const int index = reader->idle_threads[--reader->num_idle];
        struct ReadingThread* thread = &reader->threads[index];
        thread->piece = cut_piece(reader, TAILQ_FIRST(&backlog->reads), drive);
        store_flag(&thread->has_piece, true);
        wakeups.bits[index / GROUP_THREADS] |= 1u << index % GROUP_THREADS;
    }
    return wakeups;
}

void reassign_piece(struct Reader* reader, struct Piece* piece) {
    leave_drive(reader, piece);
    int best_drive = piece->drive;
    double best_ns = INFINITY;
    for (int i = 0; i < reader->setup.num_drives; i++) {
        const double drive_ns = finish_ns(reader, i, piece->span.nbytes);
        if (reader->drives[i].is_working && drive_ns < best_ns) {
            best_drive = i;
            best_ns = drive_ns;
        }
    }
    enter_drive(reader, piece, best_drive);
}

void finish_piece(struct Reader* reader, struct ReadingThread* thread, bool was_read) {
    const struct Piece* piece = &thread->piece;
    piece->read->pieces_in_flight--;
    end_read_if_done(reader, piece->read);

    struct Drive* drive = &reader->drives[piece->drive];
    if (was_read) {
        reader->bytes_read += piece->span.nbytes;
        if (drive->urgent_pieces.num_open > 0) {
            drive->bytes_while_urgent += piece->span.nbytes;
        }
    }
    leave_drive(reader, piece);
    store_flag(&thread->has_piece, false);
    reader->idle_threads[reader->num_idle++] = thread->index;
}
