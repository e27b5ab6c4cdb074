"""Decides by the clock whether to read guessed experts early: a wrong guess takes the disk from a real miss."""

from collections.abc import Iterator
from contextlib import contextmanager

from ntx_gds.backend.base import Backend
from ntx_gds.models.blocks.moe import PREFILL_ROWS
from ntx_gds.runner.stats import Stopwatch

MAX_ROWS = 4  # more rows have misses enough to keep the disk busy
WARM_UP, TRIAL, PERIOD = 16, 64, 512  # in passes. A trial starts each period
_MIN_GAIN = 0.02


class ExpertPrefetch:
    """In a trial, passes go with and without it by turns, so that a change of topic weighs on both alike."""

    def __init__(self, backend: Backend, *, on_disk: bool) -> None:
        self._backend, self._on_disk, self._passes = backend, on_disk, -WARM_UP
        self._seconds, self._pays = {True: 0.0, False: 0.0}, False

    @contextmanager
    def one_pass(self, rows: int) -> Iterator[bool]:
        """Yields whether to look ahead. A mixture waits for each router, so the host's time is the pass's."""
        if rows > MAX_ROWS or not self._on_disk:
            yield rows >= PREFILL_ROWS  # whose link would otherwise idle during attention
            return
        at, watch = self._passes % PERIOD, Stopwatch(self._backend)
        on = at % 2 == 1 if at < TRIAL else self._pays
        yield on
        self._passes += 1
        if at < TRIAL:
            self._seconds[on] += watch.seconds() / rows
        if at == TRIAL - 1:
            self._pays = self._seconds[True] < (1 - _MIN_GAIN) * self._seconds[False]
            self._seconds = {
                key: seconds / 2 for key, seconds in self._seconds.items()
            }  # one trial is noisy
