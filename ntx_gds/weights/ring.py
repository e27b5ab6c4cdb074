"""A ring of device slots, through which one tier's units pass in the order of use, wrapping into the next pass."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Event
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Read, Reader
from ntx_gds.weights.idle_vram_cache import IdleVramCache
from ntx_gds.weights.units import Unit


@dataclass(eq=False)
class Slot:
    memory: Tensor
    released: Event  # recorded after the last kernel that reads it
    loaded_bytes: int = 0  # over the link


class Ring(ABC):
    def __init__(
        self, backend: Backend, units: Sequence[Unit], slots: int, slot_bytes: int
    ) -> None:
        self._backend, self._upcoming = backend, cycle(units)
        self._slots = [Slot(backend.alloc(slot_bytes), backend.event()) for _ in range(slots)]
        self._filled: deque[tuple[Slot, Unit]] = deque()
        self.borrowers = units[
            slots:
        ]  # the others start to load before it is known what their pass leaves idle

    def start(self, loans: IdleVramCache) -> None:
        self._loans = loans
        for slot in self._slots:
            self._refill(slot)

    def acquire(self, unit: Unit) -> Tensor:
        """Orders later compute after the unit's arrival."""
        slot, arriving = self._filled[0]
        assert arriving is unit, f"{unit.name} was used out of order"
        self._await_load(slot)
        self._loans.complete(unit, slot.memory)
        return slot.memory

    def release(self) -> int:
        """Returns how much of the unit crossed the link."""
        slot, _ = self._filled.popleft()
        nbytes = slot.loaded_bytes
        self._backend.compute.record(slot.released)
        self._refill(slot)
        return nbytes

    def _refill(self, slot: Slot) -> None:
        self._filled.append((slot, unit := next(self._upcoming)))
        self._load(slot, unit, spans := self._loans.missing(unit))
        slot.loaded_bytes = sum(map(len, spans))

    @abstractmethod
    def _load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None: ...

    @abstractmethod
    def _await_load(self, slot: Slot) -> None: ...


class RamRing(Ring):
    """Streams and events do all the ordering, so the host never waits."""

    def __init__(
        self, backend: Backend, copies: Mapping[Unit, Array], slots: int, slot_bytes: int
    ) -> None:
        super().__init__(backend, list(copies), slots, slot_bytes)
        self._copies = copies
        self._loaded = {slot: backend.event() for slot in self._slots}
        self._faster = backend.faster_upload(max(copies.values(), key=len), self._slots[0].memory)
        self.is_bottleneck = True  # so that the ops have time to spare

    def _load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None:
        upload = self._faster if self._faster and self.is_bottleneck else self._backend.copy.upload
        self._backend.copy.wait(slot.released)
        for span in spans:
            upload(
                self._copies[unit][span.start : span.stop], slot.memory.rows(span.start, len(span))
            )
        self._backend.copy.record(self._loaded[slot])

    def _await_load(self, slot: Slot) -> None:
        self._backend.compute.wait(self._loaded[slot])


class DiskRing(Ring):
    """A file read ignores streams, so a feeder thread waits for each release on the host, then starts the reads."""

    def __init__(
        self,
        backend: Backend,
        reader: Reader[Tensor],
        units: Sequence[Unit],
        slots: int,
        slot_bytes: int,
    ) -> None:
        super().__init__(backend, units, slots, slot_bytes)
        self._reader, self._feeder = reader, ThreadPoolExecutor(1, "feeder")
        self._reads: dict[Slot, Future[list[Read]]] = {}
        for slot in self._slots:
            reader.register(slot.memory)

    def close(self) -> None:
        self._feeder.shutdown(cancel_futures=True)

    def _load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None:
        def feed() -> list[Read]:
            slot.released.sync()
            return [
                self._reader.start(*read)
                for span in spans
                for read in unit.device_ranges(slot.memory, span)
            ]

        self._reads[slot] = self._feeder.submit(feed)

    def _await_load(self, slot: Slot) -> None:
        for read in self._reads[slot].result():
            read.wait()
