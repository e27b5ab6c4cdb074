// Reads one piece. The caller does not hold the lock.
#pragma once
#include "cpu/reader/state.h"

#pragma GCC visibility push(hidden)

// Blocks until the piece has its right bytes. Returns false if the reader has failed instead.
bool read_piece(struct Reader* reader, struct Piece* piece);

#pragma GCC visibility pop
