"""This module parses requests off the event loop, so that a large one delays no other client."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from ntx_gds.yield_points import yield_hook

_Result = TypeVar("_Result")

# Each pool takes the bodies up to a size, so that no request queues behind far larger ones.
# Threads share the GIL, so more of them help only while some wait for a child process.
_THREADS_BY_MAX_BYTES = {64 << 10: 4, 1 << 20: 2, math.inf: 1}

# The engine gives up the GIL at every launch and read, so it crawls beside a thread that computes.
# After its first turn, such a thread therefore sleeps between turns while the engine has work.
_FIRST_TURN_S = 0.05
_TURN_S = 0.005
_SLEEP_S = 0.01


class ParserPools:
    """Runs the work that prepares requests. `is_engine_busy` is called from the pools' threads."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_engine_busy = is_engine_busy
        self._pools = {
            max_bytes: ThreadPoolExecutor(num_threads, "parser")
            for max_bytes, num_threads in _THREADS_BY_MAX_BYTES.items()
        }

    async def run(self, parse: Callable[[], _Result], body_bytes: int) -> _Result:
        """Returns the result of `parse`. Cancelling this ends `parse` at its next yield point."""
        pool = next(pool for max_bytes, pool in self._pools.items() if body_bytes <= max_bytes)
        job = _Job(self._is_engine_busy)
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, job.run, parse)
        finally:
            job.is_abandoned = True


class _Job:
    """Pauses or ends one request's work at its yield points. Turns are in CPU time."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self.is_abandoned = False
        self._is_engine_busy = is_engine_busy
        self._turn_ends_at = 0.0

    def run(self, parse: Callable[[], _Result]) -> _Result:
        self._turn_ends_at = time.thread_time() + _FIRST_TURN_S
        with yield_hook(self._on_yield_point):
            return parse()

    def _on_yield_point(self) -> None:
        if self.is_abandoned:
            raise CancelledError
        if self._is_engine_busy() and time.thread_time() >= self._turn_ends_at:
            time.sleep(_SLEEP_S)
            self._turn_ends_at = time.thread_time() + _TURN_S
