"""Holds the threads of the CPU backend, which kernels/cpu/backend/parallel.c runs."""

import ctypes
import weakref

from ntx_gds.errors import NtxError


class ThreadPool:
    """Has `num_threads - 1` workers, since the calling thread works too. They sleep when idle.

    Only one thread at a time may run kernels on a pool.

    Attributes:
        handle: The pointer that the library's kernels take. Once the pool is closed it is None,
            with which the caller works alone.
    """

    def __init__(self, library: ctypes.CDLL, num_threads: int) -> None:
        library.thread_pool_open.argtypes = [ctypes.c_int]
        library.thread_pool_open.restype = ctypes.c_void_p
        library.thread_pool_close.argtypes = [ctypes.c_void_p]
        library.thread_pool_close.restype = None

        self.handle: int | None = library.thread_pool_open(num_threads)
        if not self.handle:
            raise NtxError(
                f"The system refused to start {num_threads} threads. "
                "Pass a lower --threads, or raise the limit on processes (`ulimit -u`)."
            )
        self._end_workers = weakref.finalize(self, library.thread_pool_close, self.handle)
        self._end_workers.atexit = False  # At exit, a daemon thread may still be in a kernel.

    def close(self) -> None:
        """Ends the workers, and blocks until they are gone. No kernel may be running."""
        self.handle = None
        self._end_workers()
