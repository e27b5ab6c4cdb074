// Keeps the open reads, from their commands until they end. The caller holds the lock.
#pragma once
#include "cpu/reader/state.h"

#pragma GCC visibility push(hidden)

// Takes all posted commands, and releases a stalled stream if no urgent read is open then.
void take_commands(struct Reader* reader);

// Records that the next bytes of a read have become a piece in flight.
void advance_read(struct Reader* reader, struct Read* read, long long nbytes);

// Tells the GPU that a read has ended, if it has no piece in flight and none to start.
void end_read_if_done(struct Reader* reader, struct Read* read);

void drop_guesses(struct Reader* reader);

// Starts no more pieces, so that every read ends as soon as those in flight have.
void fail_reader(struct Reader* reader);

#pragma GCC visibility pop
