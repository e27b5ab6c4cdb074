// Wakes the reading threads.
#pragma once
#include "cpu/reader/state.h"

#pragma GCC visibility push(hidden)

// Starts the pieces that may start, releases the lock, and wakes their threads.
void dispatch_and_unlock(struct Reader* reader);

#pragma GCC visibility pop
