"""Experts in VRAM slots, which are filled on demand from RAM or disk, and evicted by their decayed use counts.

An expert comes from disk straight to VRAM, and goes to RAM when it is evicted, so RAM holds what VRAM lacks.
Only the copy stream touches RAM's slots, so they need no fences.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.base import Backend
from ntx_gds.backend.files import Read, Reader
from ntx_gds.backend.host import host_array
from ntx_gds.backend.tensor import Array, Tensor
from ntx_gds.report import Reporter
from ntx_gds.weights.expert_placement import ExpertPlacement, Pool
from ntx_gds.weights.expert_policy import Slots, UseCounts
from ntx_gds.weights.expert_stack import ExpertStack
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.traffic import Traffic
from ntx_gds.weights.units import Unit

_HIT: tuple[Tier, list[Read]] = "vram", []
_WINDOWS_TO_GUESS = 4  # a pool's least size for it. Two layers' guesses hold slots, and the misses must find others


class Guess(NamedTuple):
    """What the next layer is likely to pick. A wrong one costs a read, and changes no result."""

    stack: ExpertStack
    experts: Array


class _Pool:
    def __init__(self, backend: Backend, sizes: Pool, experts: int, device: Tensor, host: Array) -> None:
        self.vram, self.ram = Slots(sizes.vram, experts), Slots(sizes.ram, experts)
        self.device = [device.rows(slot * sizes.slot_bytes, sizes.slot_bytes) for slot in range(sizes.vram)]
        self.host = host.reshape(sizes.ram, sizes.slot_bytes)
        self.loaded = [backend.event() for _ in self.device]  # after the last copy from or to the slot
        self.released = [backend.event() for _ in self.device]  # after the last kernel that reads it


class ExpertCache:
    """`window` is how many misses may be loading at once."""

    def __init__(
        self, backend: Backend, stacks: Sequence[ExpertStack], placement: ExpertPlacement, window: int, traffic: Traffic
    ) -> None:
        self._backend, self._stacks, self._window, self._traffic = backend, stacks, window, traffic
        self._width, self._layers = stacks[0].experts, {stack: layer for layer, stack in enumerate(stacks)}
        self.device = backend.alloc(sum(pool.vram * pool.slot_bytes for pool in placement.pools))
        self._host = host_array(placement.ram_bytes)
        self._pools: dict[int, _Pool] = {}  # by slot size
        self._guessed: dict[int, list[Read]] = {}  # experts that have slots, and may still be on their way
        device_at = host_at = 0
        for sizes in placement.pools:
            device_bytes, host_bytes = sizes.vram * sizes.slot_bytes, sizes.ram * sizes.slot_bytes
            memory = self.device.rows(device_at, device_bytes), self._host[host_at : host_at + host_bytes]
            self._pools[sizes.slot_bytes] = _Pool(backend, sizes, len(stacks) * self._width, *memory)
            device_at, host_at = device_at + device_bytes, host_at + host_bytes

    def load(
        self,
        counts: Array | None,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Blocks until VRAM has the experts with the highest counts[layer, expert], and RAM the next."""
        counts = np.zeros((len(self._stacks), self._width)) if counts is None else counts
        self._reader, self._uses = reader, UseCounts(counts.ravel())
        reader.register(self.device)
        in_vram, in_ram = list[tuple[Unit, Tensor]](), list[tuple[Unit, Array]]()
        across_layers = np.arange(counts.size).reshape(counts.shape).T.ravel()  # so that ties favour no layer
        ranked = across_layers[np.argsort(-counts.ravel()[across_layers], kind="stable")].tolist()
        for size, pool in self._pools.items():
            own = [expert for expert in ranked if self._stacks[expert // self._width].slot_bytes == size]
            for slot, expert in enumerate(own[: len(pool.device)]):
                pool.vram.put(slot, expert)
                in_vram.append((self._unit(expert), pool.device[slot]))
            for slot, expert in enumerate(own[len(pool.device) :][: len(pool.host)]):
                pool.ram.put(slot, expert)
                in_ram.append((self._unit(expert), pool.host[slot]))
        to_vram = sorted(chain.from_iterable(unit.device_ranges(to) for unit, to in in_vram), key=lambda r: r[:2])
        to_ram = sorted(chain.from_iterable(unit.host_ranges(to) for unit, to in in_ram), key=lambda r: r[:2])
        for nbytes in chain(reader.read_all(to_vram), host_reader.read_all(to_ram)):
            advance(nbytes)
        if self._host.nbytes and not self._backend.pin(self._host):
            reporter.warn("The driver refused to pin the experts in RAM, so they move more slowly. Lower --ram.")

    def counts(self) -> Array:
        """[layer, expert]"""
        return self._uses.counts().reshape(-1, self._width)

    def use(
        self,
        stack: ExpertStack,
        shares: Array,
        meanwhile: Callable[[], None],
        *,
        hits_first: bool = False,
        guess: Guess | None = None,
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Leases each expert that has a share of the rows, until the next is asked for.

        They come in order of number, or else as they are likely to arrive. Each is read at most once. `meanwhile` is
        called once the first misses have started. It blocks on disk reads, and raises if one failed.
        """
        if (layer := self._layers[stack]) == 0:
            self._uses.start_pass()
        first, picked = layer * self._width, np.flatnonzero(shares)
        self._uses.add(first + picked, shares[picked])
        pool, wanted = self._pools[stack.slot_bytes], first + picked
        for expert in [expert for expert in self._guessed if not hits_first or expert // self._width != layer]:
            _wait(self._guessed.pop(expert))
        if hits_first:
            wanted = np.array(sorted(wanted.tolist(), key=lambda expert: self._distance(pool, expert)))
        loading: dict[int, tuple[Tier, list[Read]]] = {}
        for done, expert in enumerate(wanted.tolist()):
            self._start_misses(pool, waiting := wanted[done:], loading)
            if not done:
                meanwhile()
            if guess and not len(pool.vram.lacking(waiting)):  # so guesses queue behind every real miss
                self._start_guess(guess, waiting)
                guess = None
            if expert in self._guessed:
                loading[expert] = "disk", self._guessed.pop(expert)
            slot, (source, reads) = pool.vram.of[expert], loading.pop(expert, _HIT)
            self._traffic.expert_uses[source] += 1
            if source != "vram":
                _wait(reads)
                self._backend.compute.wait(pool.loaded[slot])
            yield expert - first, self._unit(expert).tensors(pool.device[slot].address)
            self._backend.compute.record(pool.released[slot])

    def _distance(self, pool: _Pool, expert: int) -> int:
        if expert in pool.vram:
            return 2 if expert in self._guessed else 0
        return 1 if expert in pool.ram else 3

    def _start_misses(self, pool: _Pool, waiting: Array, loading: dict[int, tuple[Tier, list[Read]]]) -> None:
        """Few at a time, so that a prompt passes through the cheapest slots and leaves the others be."""
        for expert in pool.vram.lacking(waiting)[: self._window - len(loading)].tolist():
            slot = self._cheapest(pool, waiting)
            if slot is None and expert != waiting[0]:
                return
            if slot is None:  # nothing is loading yet, and all slots hold later experts. The last makes way
                slot = int(pool.vram.holders.argmax())
            self._write_back(pool, slot, waiting)
            loading[expert] = self._fill(pool, slot, expert)

    def _start_guess(self, guess: Guess, waiting: Array) -> None:
        """Only from disk: RAM is quick enough to wait for."""
        pool, experts = self._pools[guess.stack.slot_bytes], self._layers[guess.stack] * self._width + guess.experts
        if len(pool.device) < _WINDOWS_TO_GUESS * self._window:
            return
        spared = np.concatenate([waiting, experts])
        for expert in pool.ram.lacking(pool.vram.lacking(experts))[: self._window].tolist():
            if (slot := self._cheapest(pool, spared)) is not None:
                self._write_back(pool, slot, spared)
                _, self._guessed[expert] = self._fill(pool, slot, expert)

    def _cheapest(self, pool: _Pool, spared: Array) -> int | None:
        return pool.vram.cheapest(self._uses.scores, np.concatenate([spared, np.fromiter(self._guessed, int)]))

    def _write_back(self, pool: _Pool, slot: int, waiting: Array) -> None:
        evicted, scores = int(pool.vram.holders[slot]), self._uses.scores
        if evicted in pool.ram:
            return
        if (room := pool.ram.cheapest(scores, pool.vram.lacking(waiting), scores[evicted], pool.vram)) is not None:
            self._backend.copy.download(pool.device[slot], pool.host[room])
            pool.ram.put(room, evicted)

    def _fill(self, pool: _Pool, slot: int, expert: int) -> tuple[Tier, list[Read]]:
        copy, unit = self._backend.copy, self._unit(expert)
        source: Tier = "ram" if expert in pool.ram else "disk"
        pool.vram.put(slot, expert)
        self._traffic.streamed_bytes[source] += unit.nbytes
        copy.wait(pool.released[slot])
        if source == "ram":
            copy.upload(pool.host[pool.ram.of[expert], : unit.nbytes], pool.device[slot])
        copy.record(pool.loaded[slot])
        if source == "ram":
            return source, []
        pool.loaded[slot].sync()  # a file read ignores streams
        return source, [self._reader.start(*extent) for extent in unit.device_ranges(pool.device[slot])]

    def _unit(self, expert: int) -> Unit:
        layer, number = divmod(expert, self._width)
        return self._stacks[layer].unit(number)


def _wait(reads: list[Read]) -> None:
    for read in reads:
        read.wait()
