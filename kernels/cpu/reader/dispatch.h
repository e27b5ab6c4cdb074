// Gives pieces to drives and threads. The caller holds the lock.
#pragma once
#include "cpu/reader/state.h"

#pragma GCC visibility push(hidden)

// Gives idle threads all the pieces that may start now. The caller must then wake those threads.
struct Wakeups dispatch_pieces(struct Reader* reader);

// Moves a piece that must be read again to the drive that would finish it first.
void reassign_piece(struct Reader* reader, struct Piece* piece);

// Accounts for a thread's piece, ends its read if it was the last, and makes the thread idle.
void finish_piece(struct Reader* reader, struct ReadingThread* thread, bool was_read);

#pragma GCC visibility pop
