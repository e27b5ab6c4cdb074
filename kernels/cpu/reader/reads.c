#include "cpu/reader/reads.h"

static struct Backlog* backlog_of(struct Reader* reader, const struct Read* read) {
    return read->is_urgent ? &reader->urgent_backlog : &reader->guess_backlog;
}

static void join_backlog(struct Reader* reader, struct Read* read) {
    if (read->unstarted_bytes > 0) {
        struct Backlog* backlog = backlog_of(reader, read);
        TAILQ_INSERT_TAIL(&backlog->reads, read, link);
        backlog->nbytes += read->unstarted_bytes;
    }
}

static void leave_backlog(struct Reader* reader, struct Read* read) {
    if (read->unstarted_bytes > 0) {
        struct Backlog* backlog = backlog_of(reader, read);
        TAILQ_REMOVE(&backlog->reads, read, link);
        backlog->nbytes -= read->unstarted_bytes;
    }
}

void advance_read(struct Reader* reader, struct Read* read, long long nbytes) {
    struct Backlog* backlog = backlog_of(reader, read);
    backlog->nbytes -= nbytes;
    read->unstarted_bytes -= nbytes;
    if (read->unstarted_bytes == 0) {
        TAILQ_REMOVE(&backlog->reads, read, link);
    }
    read->extent_offset += nbytes;
    if (read->extent_offset == read->extent->nbytes) {
        read->extent++;
        read->extent_offset = 0;
    }
    read->pieces_in_flight++;
}

void end_read_if_done(struct Reader* reader, struct Read* read) {
    if (read->unstarted_bytes > 0 || read->pieces_in_flight > 0) {
        return;
    }
    store_word(&reader->setup.queue->ended[read - reader->reads], 1);
    read->is_open = false;

    if (read->is_urgent) {
        count_closed(&reader->urgent_reads);
        if (reader->urgent_reads.num_open == 0) {
            pthread_cond_signal(&reader->poller_needed);
        }
    }
    count_closed(&reader->open_reads);
    if (reader->open_reads.num_open == 0) {
        pthread_cond_signal(&reader->all_ended);
    }
}

static void abandon_read(struct Reader* reader, struct Read* read) {
    if (read->is_open) {
        leave_backlog(reader, read);
        read->unstarted_bytes = 0;
        end_read_if_done(reader, read);
    }
}

void drop_guesses(struct Reader* reader) {
    for (int ticket = 0; ticket < NUM_TICKETS; ticket++) {
        if (!reader->reads[ticket].is_urgent) {
            abandon_read(reader, &reader->reads[ticket]);
        }
    }
}

void fail_reader(struct Reader* reader) {
    reader->has_failed = true;
    for (int ticket = 0; ticket < NUM_TICKETS; ticket++) {
        abandon_read(reader, &reader->reads[ticket]);
    }
}

static void hurry_read(struct Reader* reader, struct Read* read) {
    if (read->is_open && !read->is_urgent) {
        leave_backlog(reader, read);
        read->is_urgent = true;
        count_opened(&reader->urgent_reads);
        join_backlog(reader, read);
    }
}

static void open_read(struct Reader* reader, struct Read* read, struct ReadCommand command) {
    const struct ReaderSetup* setup = &reader->setup;
    const int route = command.kind == READ_TO_VRAM ? VRAM_ROUTE : RAM_ROUTE;
    const bool is_known_expert = command.expert >= 0 && command.expert < setup->num_experts;
    if (read->is_open || !is_known_expert || !setup->routes[route].read) {
        fail_reader(reader);
    }
    if (read->is_open) {
        return;  // The ticket ends with its earlier read.
    }

    *read = (struct Read){.is_open = true, .route = route, .target = command.target};
    count_opened(&reader->open_reads);
    if (!reader->has_failed) {
        const int* bounds = &setup->first_extents[command.expert];
        read->extent = &setup->extents[bounds[0]];
        for (int i = bounds[0]; i < bounds[1]; i++) {
            read->unstarted_bytes += setup->extents[i].nbytes;
        }
    }
    join_backlog(reader, read);
    if (command.kind != GUESS_TO_RAM) {
        hurry_read(reader, read);
    }
    end_read_if_done(reader, read);
}

// A command that breaks the protocol fails the reader.
static void take_command(struct Reader* reader, struct ReadCommand command) {
    if (command.ticket < 0 || command.ticket >= NUM_TICKETS) {
        fail_reader(reader);
        return;
    }
    struct Read* read = &reader->reads[command.ticket];
    reader->expects_more = command.kind == MORE_FOLLOW;
    switch (command.kind) {
        case READ_TO_RAM:
        case READ_TO_VRAM:
        case GUESS_TO_RAM:
            open_read(reader, read, command);
            break;
        case HURRY:
            hurry_read(reader, read);
            break;
        case DROP:
            abandon_read(reader, read);
            break;
        case MORE_FOLLOW:
            break;
        default:
            fail_reader(reader);
    }
}

void take_commands(struct Reader* reader) {
    struct ReadQueue* queue = reader->setup.queue;
    // The GPU posts before it stalls. So `posted`, read second, covers all that the stall is for.
    const bool is_stalled = load_word(&queue->stalled);
    const long long posted = load_word(&queue->posted);
    for (long long i = reader->num_taken; i < posted; i++) {
        take_command(reader, queue->commands[i % QUEUE_COMMANDS]);
    }
    store_word(&reader->num_taken, posted);
    if (is_stalled && reader->urgent_reads.num_open == 0) {
        store_word(&queue->stalled, 0);
    }
}
