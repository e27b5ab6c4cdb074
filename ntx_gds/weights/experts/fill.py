"""Fills the empty slots of both caches, hottest experts first: at once, or while no pass runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Reader
from ntx_gds.sizes import MIB, ceil_div
from ntx_gds.weights.experts.pools import ExpertPools, SlotPool

_STEP_BYTES = 64 * MIB  # A request that comes during a step waits for it.
_IDLE_S = 0.02  # A longer pause than this lies between requests, and not between passes.


class Readers(NamedTuple):
    to_vram: Reader[Tensor]
    to_ram: Reader[Array]


def fill_caches(
    pools: ExpertPools, scores: Array, readers: Readers, max_bytes: int, max_duplicates: int
) -> Iterator[int]:
    """Loads about `max_bytes` of the hottest missing experts. No queued work may use empty slots.

    It blocks, and yields the bytes that each transfer has read from disk. If it yields nothing, the
    caches are full. `max_duplicates` is how many experts of a pool that RAM cannot hold whole may
    get a slot in both tiers, if RAM has slots to spare.
    """
    total_experts = len(scores)
    to_vram = {}
    to_ram = {}
    for pool, ranked in pools.rank(scores).items():
        pool_bytes = ceil_div(max_bytes * len(pool.experts), total_experts)
        count = ceil_div(pool_bytes, pool.layout.slot_bytes)
        to_vram[pool] = pool.vram.missing(ranked)[: min(count, len(pool.vram.empty_slots))]
        wanted = _wanted_in_ram(pool, ranked, to_vram[pool], max_duplicates)
        if not pool.ram_holds_all:  # Otherwise VRAM takes its experts from RAM, which is quick.
            count -= len(to_vram[pool])
        to_ram[pool] = pool.ram.missing(wanted)[: min(count, len(pool.ram.empty_slots))]

    yield from pools.fill_ram(to_ram, readers.to_ram)
    for source, nbytes in pools.fill_vram(to_vram, scores, readers.to_vram):
        yield nbytes if source == "disk" else 0


def _wanted_in_ram(pool: SlotPool, ranked: Array, to_vram: Array, max_duplicates: int) -> Array:
    """Lists the experts that RAM should have, in order of priority."""
    if pool.ram_holds_all:
        return ranked
    in_vram = np.isin(ranked, pool.vram.slot_to_expert) | np.isin(ranked, to_vram)
    # Kernels evict the coldest first, and can keep only one that has a copy in RAM.
    duplicates = ranked[in_vram][::-1][:max_duplicates]
    return np.concatenate([ranked[~in_vram], duplicates])


class EngineFirstLock:
    """Guards the cache's state. The engine's thread holds it for a pass, and others between passes.

    Any of them may take it again while holding it.
    """

    def __init__(self) -> None:
        self.between_passes = threading.RLock()
        self._engine_depth = 0
        self._engine_left_s = 0.0

    @property
    def engine_is_idle(self) -> bool:
        return not self._engine_depth and time.monotonic() - self._engine_left_s > _IDLE_S

    @contextmanager
    def for_engine(self) -> Iterator[None]:
        self._engine_depth += 1
        try:
            with self.between_passes:
                yield
        finally:
            self._engine_left_s = time.monotonic()
            self._engine_depth -= 1


class BackgroundFill:
    """Runs the steps of a fill on a thread, whenever the engine is idle.

    A running request needs the drive for its own misses, which fill the caches too.

    Args:
        step: It loads up to so many bytes, and returns whether more may be missing.
    """

    def __init__(self, lock: EngineFirstLock, step: Callable[[int], bool]) -> None:
        self._lock = lock
        self._step = step
        self._error: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fill", daemon=True)
        self._thread.start()

    def raise_any_error(self) -> None:
        """Raises what has ended the fill. After that, some slots lack their experts' bytes."""
        if self._error:
            raise self._error

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.is_set():
            if not self._lock.engine_is_idle:
                self._stop.wait(_IDLE_S)
                continue
            with self._lock.between_passes:
                try:
                    if not self._step(_STEP_BYTES):
                        return
                except Exception as error:
                    self._error = error
                    return
