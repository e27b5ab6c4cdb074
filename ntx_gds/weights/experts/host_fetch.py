"""The host's way to fill slots: it reads a layer's picks back, and brings the misses from RAM or disk.

An expert comes from disk straight to VRAM, and goes to RAM when it is evicted, so RAM holds what VRAM lacks.
Only the copy stream touches RAM's slots, so they need no fences.
"""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Event
from ntx_gds.backend.ops.moe import MoeOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Read, Reader
from ntx_gds.weights.experts.eviction import UseCounts
from ntx_gds.weights.experts.pools import ExpertPools, SlotPool
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.traffic import Traffic

_WINDOWS_TO_GUESS = (
    4  # a pool's least size for it. Two layers' guesses hold slots, and the misses must find others
)
_WIDEST_WINDOW, _WINDOWS_IN_A_POOL = 64, 16
_COPIES_TO_AN_EVENT, _EVENTS = 8, 32


class ReadyExperts(NamedTuple):
    """Picks whose experts are in VRAM, until the next wave is asked for."""

    ranks: list[int]  # of one row
    experts: range  # of many rows: all their picks of these
    picks: int


class Prefetch(NamedTuple):
    """What a later layer is likely to pick. A wrong one costs a read, and changes no result."""

    layer: int
    experts: Array
    from_ram: bool  # too. A few rows' misses are quick enough to wait for


class _Loading(NamedTuple):
    source: Tier
    reads: list[Read]
    copied: Event  # follows the copy stream's work for it


class HostFetcher:
    def __init__(
        self,
        backend: Backend,
        ops: MoeOps,
        pools: ExpertPools,
        uses: UseCounts,
        reader: Reader[Tensor],
        used: int,
        traffic: Traffic,
    ) -> None:
        self._backend, self._ops, self._pools, self._uses = backend, ops, pools, uses
        self._reader, self._used, self._traffic = reader, used, traffic
        # An event that comes round again early only makes someone wait longer.
        self._after_copies, self._after_waves = (
            cycle([backend.event() for _ in range(_EVENTS)]) for _ in range(2)
        )
        self._in_use: dict[int, Event] = {}  # by expert: after the last kernel that reads it
        self._loading: dict[
            int, _Loading
        ] = {}  # experts that have slots, and may still be on their way
        self._unassigned: dict[int, int] = {}  # slots that the device has not been told of
        self._reading, self._reading_since = 0, 0.0

    def waves(
        self, layer: int, picks: Array, meanwhile: Callable[[], None], guess: Prefetch | None
    ) -> Iterator[ReadyExperts]:
        """One row's hits come first. Many rows' experts come in order of number, and each is read at most once.

        The compute stream must be idle. `meanwhile` is called once the first misses have started. It blocks on disk
        reads, and raises if one failed.
        """
        if layer == 0:
            self._uses.start_pass()
        pool, first, counts = (
            self._pools.of_layer[layer],
            layer * self._pools.width,
            np.bincount(picks.ravel()),
        )
        picked, one_row = counts.nonzero()[0], len(picks) == 1
        self._uses.add(first + picked, counts[picked] / len(picks))
        self._in_use.clear()
        self.settle(but=layer)
        waiting: list[int] = (first + picked).tolist()
        if one_row:
            waiting.sort(key=lambda expert: self._distance(pool, expert))
        self._start_misses(pool, waiting)
        meanwhile()
        while waiting:
            if guess and all(
                expert in pool.vram for expert in waiting
            ):  # so guesses queue behind every real miss
                self._start_guess(guess, waiting)
                guess = None
            length = self._wave_length(pool, waiting, one_row)
            wave, waiting = waiting[:length], waiting[length:]
            for expert in wave:
                self._traffic.expert_uses[
                    self._loading[expert].source if expert in self._loading else "vram"
                ] += 1
            self._arrive([expert for expert in wave if expert in self._loading])
            if one_row:
                yield ReadyExperts(
                    [rank for rank, pick in enumerate(picks[0].tolist()) if first + pick in wave],
                    range(0),
                    0,
                )
            else:
                numbers = range(wave[0] - first, wave[-1] - first + 1)
                yield ReadyExperts([], numbers, int(counts[numbers.start : numbers.stop].sum()))
            if waiting:
                self._backend.compute.record(released := next(self._after_waves))
                self._in_use |= dict.fromkeys(wave, released)
                self._start_misses(pool, waiting)

    def settle(self, but: int | None = None) -> None:
        """Waits for what was guessed, but for one layer's experts."""
        self._arrive([expert for expert in self._loading if expert // self._pools.width != but])

    def _window(self, pool: SlotPool) -> int:
        """How many misses may be loading. Few, so that a prompt passes through the cheapest slots alone."""
        return max(self._used, min(pool.sizes.vram // _WINDOWS_IN_A_POOL, _WIDEST_WINDOW))

    def _distance(self, pool: SlotPool, expert: int) -> int:
        if expert in pool.vram:
            return 2 if expert in self._loading else 0
        return 1 if expert in pool.ram else 3

    def _wave_length(self, pool: SlotPool, waiting: list[int], one_row: bool) -> int:
        """Half a window computes while the other half loads."""
        misses = max(self._window(pool) // 2, 1)
        if one_row:
            misses = len(waiting) if waiting[0] in self._loading else 0
        for length, expert in enumerate(waiting):
            misses -= expert in self._loading
            if misses < 0 or expert not in pool.vram:
                return length
        return len(waiting)

    def _start_misses(self, pool: SlotPool, waiting: list[int]) -> None:
        misses = [
            expert for expert in waiting if expert in self._loading or expert not in pool.vram
        ]
        self._start(
            pool,
            [expert for expert in misses[: self._window(pool)] if expert not in self._loading],
            waiting,
        )
        if waiting[0] not in pool.vram:  # all slots hold later experts. The last makes way
            last = max(
                expert for expert in pool.vram.holders.tolist() if expert not in self._loading
            )
            self._fill_all(pool, {waiting[0]: int(pool.vram.of[last])}, np.array(waiting))

    def _start_guess(self, guess: Prefetch, waiting: list[int]) -> None:
        pool, experts = (
            self._pools.of_layer[guess.layer],
            guess.layer * self._pools.width + guess.experts,
        )
        if pool.sizes.vram >= _WINDOWS_TO_GUESS * self._window(pool):
            absent = pool.vram.lacking(experts if guess.from_ram else pool.ram.lacking(experts))
            self._start(pool, absent[: self._window(pool)].tolist(), waiting + experts.tolist())

    def _start(self, pool: SlotPool, experts: list[int], spared: list[int]) -> None:
        """As many as there are slots for."""
        if experts:
            busy = np.array([*spared, *self._loading])
            slots = pool.vram.cheapest(self._uses.scores, busy, len(experts))
            self._fill_all(pool, dict(zip(experts, slots, strict=False)), busy)

    def _fill_all(self, pool: SlotPool, slots: dict[int, int], spared: Array) -> None:
        """The disk's come first, as they take longest."""
        order = sorted(slots, key=pool.ram.__contains__)
        for start in range(0, len(order), _COPIES_TO_AN_EVENT):
            copied = next(self._after_copies)
            for expert in order[start : start + _COPIES_TO_AN_EVENT]:
                self._fill(pool, slots[expert], copied, expert, spared)
            self._backend.copy.record(copied)

    def _fill(self, pool: SlotPool, slot: int, copied: Event, expert: int, spared: Array) -> None:
        copy, unit, evicted = (
            self._backend.copy,
            self._pools.unit(expert),
            int(pool.vram.holders[slot]),
        )
        if released := self._in_use.pop(evicted, None):
            copy.wait(released)
        if evicted not in pool.ram:
            scores = self._uses.scores
            for room in pool.ram.cheapest(
                scores, pool.vram.lacking(spared), 1, scores[evicted], pool.vram
            ):
                copy.download(pool.slot(slot), pool.host[room])
                pool.ram.put(room, evicted)
        source: Tier = "ram" if expert in pool.ram else "disk"
        pool.vram.put(slot, expert)
        self._unassigned[expert], self._loading[expert] = (
            slot,
            _Loading(source, reads := list[Read](), copied),
        )
        self._traffic.streamed_bytes[source] += unit.nbytes
        if source == "ram":
            copy.upload(pool.host[pool.ram.of[expert], : unit.nbytes], pool.slot(slot))
        else:
            copy.sync()  # a file read ignores streams
            self._count_reading(1)
            reads += (self._reader.start(*extent) for extent in unit.device_ranges(pool.slot(slot)))

    def _arrive(self, experts: list[int]) -> None:
        """Orders later ops after them."""
        if experts and self._unassigned:
            self._ops.assign(self._pools.places, self._unassigned)
            self._unassigned = {}
        arriving = [self._loading.pop(expert) for expert in experts]
        for copied in {each.copied for each in arriving}:
            self._backend.compute.wait(copied)
        for reads in filter(None, (each.reads for each in arriving)):
            for read in reads:
                read.wait()
            self._count_reading(-1)

    def _count_reading(self, more: int) -> None:
        now = time.perf_counter()
        self._traffic.disk_wait_s += now - self._reading_since if self._reading else 0.0
        self._reading, self._reading_since = self._reading + more, now
