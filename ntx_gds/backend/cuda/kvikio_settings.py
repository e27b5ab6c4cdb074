"""Shares KvikIO's settings, which are global to the process, among all open readers.

The first reader sets them, and the last one to close restores them.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ntx_gds.io.reader import PIECE_BYTES, READ_THREADS, IOPath

_lock = threading.Lock()
_num_readers = 0
_restore = ExitStack()


@contextmanager
def shared_settings() -> Iterator[None]:
    """Keeps the settings that reads need. A reader stays inside for as long as it is open."""
    import kvikio.defaults

    global _num_readers
    with _lock:
        if _num_readers == 0:
            # Setting the threads replaces their pool, so it is done only while nothing reads.
            settings = {
                # A thread does not read while it copies its piece to the GPU.
                "num_threads": 2 * READ_THREADS,
                "bounce_buffer_size": PIECE_BYTES,
                # This concerns only the files that were opened with O_DIRECT.
                "auto_direct_io_read": True,
            }
            _restore.enter_context(kvikio.defaults.set(settings))
            _restore.callback(kvikio.bounce_buffer_free)
        _num_readers += 1
    try:
        yield
    finally:
        with _lock:
            _num_readers -= 1
            if _num_readers == 0:
                _restore.close()


@contextmanager
def route_settings(route: IOPath) -> Iterator[None]:
    """Selects a route for opening a file, or for registering or deregistering a buffer.

    A file keeps the route with which it was opened, so readers with different routes can coexist.
    """
    import kvikio.defaults

    settings = {
        "compat_mode": kvikio.CompatMode.OFF if route == "gds" else kvikio.CompatMode.ON,
        # A file gets a descriptor with O_DIRECT if either of these is on.
        "auto_direct_io_read": route != "buffered",
        "auto_direct_io_write": False,
    }
    with _lock, kvikio.defaults.set(settings):
        yield
