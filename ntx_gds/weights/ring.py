"""A ring of device slots, through which one tier's units pass in the order of use, wrapping into the next pass."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle

from ntx_gds.backend.base import Backend, Event
from ntx_gds.backend.files import Read, Reader
from ntx_gds.backend.tensor import Array, Tensor
from ntx_gds.weights.units import Unit


@dataclass(eq=False)
class Slot:
    memory: Tensor
    released: Event  # recorded after the last kernel that reads it


class Ring(ABC):
    def __init__(self, backend: Backend, units: Sequence[Unit], slots: int, slot_bytes: int) -> None:
        self._backend, self._upcoming = backend, cycle(units)
        self._slots = [Slot(backend.alloc(slot_bytes), backend.event()) for _ in range(slots)]
        self._filled: deque[tuple[Slot, Unit]] = deque()

    def start(self) -> None:
        for slot in self._slots:
            self._refill(slot)

    def acquire(self, unit: Unit) -> Tensor:
        """Orders later compute after the unit's arrival."""
        slot, arriving = self._filled[0]
        assert arriving is unit, f"{unit.name} was used out of order"
        self._await_load(slot)
        return slot.memory

    def release(self) -> None:
        slot, _ = self._filled.popleft()
        self._backend.compute.record(slot.released)
        self._refill(slot)

    def _refill(self, slot: Slot) -> None:
        self._filled.append((slot, unit := next(self._upcoming)))
        self._load(slot, unit)

    @abstractmethod
    def _load(self, slot: Slot, unit: Unit) -> None: ...

    @abstractmethod
    def _await_load(self, slot: Slot) -> None: ...


class RamRing(Ring):
    """Streams and events do all the ordering, so the host never waits."""

    def __init__(self, backend: Backend, copies: Mapping[Unit, Array], slots: int, slot_bytes: int) -> None:
        super().__init__(backend, list(copies), slots, slot_bytes)
        self._copies = copies
        self._loaded = {slot: backend.event() for slot in self._slots}

    def _load(self, slot: Slot, unit: Unit) -> None:
        self._backend.copy.wait(slot.released)
        self._backend.copy.upload(self._copies[unit], slot.memory)
        self._backend.copy.record(self._loaded[slot])

    def _await_load(self, slot: Slot) -> None:
        self._backend.compute.wait(self._loaded[slot])


class DiskRing(Ring):
    """A file read ignores streams, so a feeder thread waits for each release on the host, then starts the reads."""

    def __init__(
        self, backend: Backend, reader: Reader[Tensor], units: Sequence[Unit], slots: int, slot_bytes: int
    ) -> None:
        super().__init__(backend, units, slots, slot_bytes)
        self._reader, self._feeder = reader, ThreadPoolExecutor(1, "feeder")
        self._reads: dict[Slot, Future[list[Read]]] = {}
        for slot in self._slots:
            reader.register(slot.memory)

    def close(self) -> None:
        self._feeder.shutdown(cancel_futures=True)

    def _load(self, slot: Slot, unit: Unit) -> None:
        def feed() -> list[Read]:
            slot.released.sync()
            return [self._reader.start(*extent) for extent in unit.device_ranges(slot.memory)]

        self._reads[slot] = self._feeder.submit(feed)

    def _await_load(self, slot: Slot) -> None:
        for read in self._reads[slot].result():
            read.wait()
