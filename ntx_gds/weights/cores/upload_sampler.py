"""Times some of a ring's uploads, to learn the link's rate while the cores compete for RAM."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ntx_gds.backend.base import Backend, CopyTimer

_STRIDE = 5  # One load in so many is timed. It is odd, because kinds of unit alternate.
_MAX_TIMERS = 64


class UploadSampler:
    """Keeps a few timers going round on the copy stream. Nothing here blocks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._num_loads = 0
        self._running: deque[tuple[CopyTimer, int]] = deque()  # with the bytes of each
        self._idle: list[CopyTimer] = []

    @contextmanager
    def timing(self, nbytes: int) -> Iterator[None]:
        """Surrounds the queuing of uploads of so many bytes, and may time them."""
        self._num_loads += 1
        if self._num_loads % _STRIDE or len(self._running) == _MAX_TIMERS:
            yield
            return
        timer = self._idle.pop() if self._idle else self._backend.copy_timer()
        timer.start()
        yield
        timer.stop()
        self._running.append((timer, nbytes))

    def take(self) -> tuple[int, float]:
        """Returns the bytes and the seconds of the timed uploads that ended since the last call."""
        total_bytes = 0
        total_s = 0.0
        while self._running:
            timer, nbytes = self._running[0]
            seconds = timer.seconds()
            if seconds is None:
                break
            total_bytes += nbytes
            total_s += seconds
            self._running.popleft()
            self._idle.append(timer)
        return total_bytes, total_s
