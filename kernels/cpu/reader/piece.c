#include "cpu/reader/piece.h"

#include <errno.h>
#include <sys/stat.h>

#include "cpu/reader/dispatch.h"
#include "cpu/reader/reads.h"

// Reads until the span is whole or the file ends. Returns the bytes read, or an error code negated.
static long long read_span(struct Route route, long long handle, struct Extent span) {
    long long done = 0;
    while (done < span.nbytes) {
        // O_DIRECT cannot go on from the middle of a block.
        const long long resume = done - done % READ_ALIGNMENT;
        const long long result = route.read(route.context, handle, span.slot_offset + resume,
                                            span.nbytes - resume, span.file_offset + resume);
        if (result == -EINTR) {
            continue;
        }
        if (result < 0) {
            return result;
        }
        if (resume + result <= done) {
            break;
        }
        done = resume + result;
    }
    return done;
}

static bool has_stamp(const struct Source* source, struct Stamp stamp) {
    struct stat status;
    return fstat((int)source->descriptor, &status) == 0 && status.st_size == stamp.size &&
           timespec_ns(status.st_mtim) == stamp.mtime_ns &&
           timespec_ns(status.st_ctim) == stamp.ctime_ns;
}

static enum Verdict try_piece(const struct Reader* reader, const struct Piece* piece,
                              int num_repeats) {
    const struct Source* source = find_source(reader, piece->drive, piece->span.file);
    const struct Route route = reader->setup.routes[piece->route];
    const long long result = read_span(route, source->handles[piece->route], piece->span);
    // A write changes the stamp as it begins, so none has overlapped the piece if this is the same.
    const bool has_new_stamp = !has_stamp(source, piece->trusted_stamp);
    if (result >= piece->span.nbytes && !has_new_stamp) {
        return ACCEPT_PIECE;
    }
    const struct Incident incident = {
        .drive = piece->drive,
        .file = (int)piece->span.file,
        .route = piece->route,
        .num_repeats = num_repeats,
        .nbytes = piece->span.nbytes,
        .result = result,
        .has_new_stamp = has_new_stamp,
    };
    return reader->setup.judge(&incident);
}

bool read_piece(struct Reader* reader, struct Piece* piece) {
    for (int num_repeats = 0;; num_repeats++) {
        const enum Verdict verdict = try_piece(reader, piece, num_repeats);
        if (verdict == ACCEPT_PIECE) {
            return true;
        }
        pthread_mutex_lock(&reader->lock);
        const bool should_repeat = verdict == REPEAT_PIECE && !reader->has_failed;
        if (should_repeat) {
            reassign_piece(reader, piece);
        } else {
            fail_reader(reader);
        }
        pthread_mutex_unlock(&reader->lock);
        if (!should_repeat) {
            return false;
        }
    }
}
