"""The host's way to fill slots: it reads a layer's picks back, and brings the misses from RAM or disk.

An expert comes from disk straight to VRAM, and goes to RAM when it is evicted, so RAM holds what VRAM lacks.
Only the copy stream touches RAM's slots, so they need no fences.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.base import Backend
from ntx_gds.backend.extra.experts import ExpertOps
from ntx_gds.backend.files import Read, Reader
from ntx_gds.backend.tensor import Array, Tensor
from ntx_gds.weights.expert_policy import UseCounts
from ntx_gds.weights.expert_pools import ExpertPools, SlotPool
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.traffic import Traffic

_WINDOWS_TO_GUESS = 4  # a pool's least size for it. Two layers' guesses hold slots, and the misses must find others
_WIDEST_WINDOW, _WINDOWS_IN_A_POOL = 32, 16


class Wave(NamedTuple):
    """Picks whose experts are in VRAM, until the next wave is asked for."""

    ranks: list[int]  # of one row
    experts: range  # of many rows: all their picks of these
    picks: int


class Guess(NamedTuple):
    """What a later layer is likely to pick. A wrong one costs a read, and changes no result."""

    layer: int
    experts: Array
    from_ram: bool  # too. A few rows' misses are quick enough to wait for


class _Loading(NamedTuple):
    source: Tier
    reads: list[Read]


class Fetcher:
    def __init__(
        self,
        backend: Backend,
        ops: ExpertOps,
        pools: ExpertPools,
        uses: UseCounts,
        reader: Reader[Tensor],
        used: int,
        traffic: Traffic,
    ) -> None:
        self._backend, self._ops, self._pools, self._uses = backend, ops, pools, uses
        self._reader, self._used, self._traffic = reader, used, traffic
        # By pool and slot: after the last copy from or to it, and after the last kernel that reads it.
        self._loaded = {pool: [backend.event() for _ in pool.vram.holders] for pool in pools.all}
        self._released = {pool: [backend.event() for _ in pool.vram.holders] for pool in pools.all}
        self._loading: dict[int, _Loading] = {}  # experts that have slots, and may still be on their way
        self._unassigned: dict[int, int] = {}  # slots that the device has not been told of
        self._reading, self._reading_since = 0, 0.0

    def waves(self, layer: int, picks: Array, meanwhile: Callable[[], None], guess: Guess | None) -> Iterator[Wave]:
        """One row's hits come first. Many rows' experts come in order of number, and each is read at most once.

        `meanwhile` is called once the first misses have started. It blocks on disk reads, and raises if one failed.
        """
        if layer == 0:
            self._uses.start_pass()
        pool, first, counts = self._pools.of_layer[layer], layer * self._pools.width, np.bincount(picks.ravel())
        wanted, one_row = first + np.flatnonzero(counts), len(picks) == 1
        self._uses.add(wanted, counts[wanted - first] / len(picks))
        self.settle(but=layer)
        if one_row:
            wanted = np.array(sorted(wanted.tolist(), key=lambda expert: self._distance(pool, expert)))
        waiting = wanted
        while len(waiting):
            self._start_misses(pool, waiting)
            if waiting is wanted:
                meanwhile()
            if guess and not len(pool.vram.lacking(waiting)):  # so guesses queue behind every real miss
                self._start_guess(guess, waiting)
                guess = None
            wave, waiting = np.split(waiting, [self._wave_length(pool, waiting.tolist(), one_row)])
            for expert in wave.tolist():
                self._traffic.expert_uses[self._arrive(expert) if expert in self._loading else "vram"] += 1
            if self._unassigned:
                self._ops.assign(self._pools.places, self._unassigned)
                self._unassigned = {}
            numbers = (wave - first).tolist()
            ranks = [rank for rank, number in enumerate(picks[0].tolist()) if number in numbers] if one_row else []
            yield Wave(ranks, range(numbers[0], numbers[-1] + 1), int(counts[numbers].sum()))
            for slot in pool.vram.of[wave].tolist():
                self._backend.compute.record(self._released[pool][slot])

    def settle(self, but: int | None = None) -> None:
        """Waits for what was guessed, but for one layer's experts."""
        for expert in [expert for expert in self._loading if expert // self._pools.width != but]:
            self._arrive(expert)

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
        for length, (expert, slot) in enumerate(zip(waiting, pool.vram.of[waiting].tolist(), strict=True)):
            misses -= expert in self._loading
            if slot < 0 or misses < 0:
                return length
        return len(waiting)

    def _start_misses(self, pool: SlotPool, waiting: Array) -> None:
        places = zip(waiting.tolist(), pool.vram.of[waiting].tolist(), strict=True)
        next_misses = [expert for expert, slot in places if slot < 0 or expert in self._loading][: self._window(pool)]
        self._start(pool, [expert for expert in next_misses if expert not in self._loading], waiting)
        if waiting[0] not in pool.vram:  # all slots hold later experts. The last makes way
            last = max(expert for expert in pool.vram.holders.tolist() if expert not in self._loading)
            self._fill(pool, int(pool.vram.of[last]), int(waiting[0]), waiting)

    def _start_guess(self, guess: Guess, waiting: Array) -> None:
        pool, experts = self._pools.of_layer[guess.layer], guess.layer * self._pools.width + guess.experts
        if pool.sizes.vram >= _WINDOWS_TO_GUESS * self._window(pool):
            absent = pool.vram.lacking(experts if guess.from_ram else pool.ram.lacking(experts))
            self._start(pool, absent[: self._window(pool)].tolist(), np.concatenate([waiting, experts]))

    def _start(self, pool: SlotPool, experts: list[int], spared: Array) -> None:
        """As many as there are slots for."""
        if experts:
            busy = np.concatenate([spared, np.fromiter(self._loading, int)])
            for expert, slot in zip(experts, pool.vram.cheapest(self._uses.scores, busy, len(experts)), strict=False):
                self._fill(pool, slot, expert, spared)

    def _write_back(self, pool: SlotPool, slot: int, spared: Array) -> None:
        evicted, scores = int(pool.vram.holders[slot]), self._uses.scores
        if evicted not in pool.ram:
            for room in pool.ram.cheapest(scores, pool.vram.lacking(spared), 1, scores[evicted], pool.vram):
                self._backend.copy.download(pool.slot(slot), pool.host[room])
                pool.ram.put(room, evicted)

    def _fill(self, pool: SlotPool, slot: int, expert: int, spared: Array) -> None:
        copy, unit, loaded = self._backend.copy, self._pools.unit(expert), self._loaded[pool][slot]
        self._write_back(pool, slot, spared)
        source: Tier = "ram" if expert in pool.ram else "disk"
        pool.vram.put(slot, expert)
        self._unassigned[expert], self._loading[expert] = slot, _Loading(source, reads := list[Read]())
        self._traffic.streamed_bytes[source] += unit.nbytes
        copy.wait(self._released[pool][slot])
        if source == "ram":
            copy.upload(pool.host[pool.ram.of[expert], : unit.nbytes], pool.slot(slot))
        copy.record(loaded)
        if source == "disk":
            loaded.sync()  # a file read ignores streams
            self._count_reading(1)
            reads += (self._reader.start(*extent) for extent in unit.device_ranges(pool.slot(slot)))

    def _arrive(self, expert: int) -> Tier:
        (source, reads), pool = self._loading.pop(expert), self._pools.of_layer[expert // self._pools.width]
        for read in reads:
            read.wait()
        if reads:
            self._count_reading(-1)
        self._backend.compute.wait(self._loaded[pool][pool.vram.of[expert]])
        return source

    def _count_reading(self, more: int) -> None:
        now = time.perf_counter()
        self._traffic.disk_wait_s += now - self._reading_since if self._reading else 0.0
        self._reading, self._reading_since = self._reading + more, now
