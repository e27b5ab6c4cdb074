"""A ring streams one tier's units through a few slots of VRAM, ahead of the kernels that use them.

Every pass uses the units in the same order, so a ring always knows what to load next. Its slots
form a queue. `acquire` gives the slot at the head, once its unit has arrived. `release` sends that
slot to the back, and starts to load the next unit into it. After the last unit comes the first
again, so loading runs on into the next pass.

Two fences guard each slot:
- *loaded*: no kernel may read the slot before its unit has arrived.
- *released*: no load may overwrite the slot before its last kernel has run. Kernels are only
  queued when `release` is called, so this is an event on the compute stream.

The bytes of a unit that the idle VRAM cache holds do not cross the link. `acquire` copies them in.
"""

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
    """Holds one unit at a time in VRAM."""

    memory: Tensor
    released: Event  # This is recorded after the last kernel that reads the slot.
    unit: Unit | None = None  # This unit is in the slot, or on its way.
    streamed_bytes: int = 0  # So much of the unit crosses the link.


class Ring(ABC):
    """Keeps the queue of slots. A subclass moves the bytes, and observes both fences."""

    def __init__(
        self, backend: Backend, units: Sequence[Unit], num_slots: int, slot_bytes: int
    ) -> None:
        self._backend = backend
        self._upcoming_units = cycle(units)
        self._slots = [Slot(backend.alloc(slot_bytes), backend.event()) for _ in range(num_slots)]
        self._queue: deque[Slot] = deque()
        # The first units start to load before it is known what VRAM their pass leaves idle.
        # So only the others may be cached there.
        self.cacheable_units = units[num_slots:]

    def start(self, idle_vram_cache: IdleVramCache) -> None:
        """Starts to load a unit into every slot."""
        self._idle_vram_cache = idle_vram_cache
        for slot in self._slots:
            self._refill(slot)

    def acquire(self, unit: Unit) -> Tensor:
        """Returns the slot of the next unit. Kernels that are queued from now on see the unit."""
        slot = self._queue[0]
        assert slot.unit is unit, f"{unit.name} was used out of order"
        self._wait_until_loaded(slot)
        self._idle_vram_cache.complete_slot(unit, slot.memory)
        return slot.memory

    def release(self) -> int:
        """Reuses the acquired slot once the kernels queued so far have run.

        Returns how many bytes of its unit crossed the link.
        """
        slot = self._queue.popleft()
        streamed_bytes = slot.streamed_bytes
        self._backend.compute.record(slot.released)
        self._refill(slot)
        return streamed_bytes

    def _refill(self, slot: Slot) -> None:
        unit = next(self._upcoming_units)
        slot.unit = unit
        self._queue.append(slot)
        spans = self._idle_vram_cache.missing_spans(unit)
        self._start_load(slot, unit, spans)
        slot.streamed_bytes = sum(map(len, spans))

    @abstractmethod
    def _start_load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None:
        """Loads these byte spans of the unit once the slot is released. It does not block."""

    @abstractmethod
    def _wait_until_loaded(self, slot: Slot) -> None:
        """Orders all later work on the compute stream after the slot's load."""


class RamRing(Ring):
    """Uploads units from RAM. Streams and events do all the ordering, so the host never waits."""

    def __init__(
        self, backend: Backend, host_copies: Mapping[Unit, Array], num_slots: int, slot_bytes: int
    ) -> None:
        super().__init__(backend, list(host_copies), num_slots, slot_bytes)
        self._host_copies = host_copies
        self._loaded = {slot: backend.event() for slot in self._slots}
        largest_copy = max(host_copies.values(), key=len)
        self._upload_kernel = backend.faster_upload(largest_copy, self._slots[0].memory)
        # The upload kernel slows compute, so it is used only while PCIe bounds the pass.
        self.is_pcie_bound = True

    def _start_load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None:
        copy_stream = self._backend.copy
        upload_kernel = self._upload_kernel if self.is_pcie_bound else None
        upload = upload_kernel or copy_stream.upload
        host_copy = self._host_copies[unit]

        copy_stream.wait(slot.released)
        for span in spans:
            upload(host_copy[span.start : span.stop], slot.memory.rows(span.start, len(span)))
        copy_stream.record(self._loaded[slot])

    def _wait_until_loaded(self, slot: Slot) -> None:
        self._backend.compute.wait(self._loaded[slot])


class DiskRing(Ring):
    """Reads units from their files. Close it before the reader.

    A file read ignores stream order, so both fences are waits on the host. A feeder thread waits
    for each release and then starts the reads, and `acquire` blocks until they have ended.
    """

    def __init__(
        self,
        backend: Backend,
        reader: Reader[Tensor],
        units: Sequence[Unit],
        num_slots: int,
        slot_bytes: int,
    ) -> None:
        super().__init__(backend, units, num_slots, slot_bytes)
        self._reader = reader
        self._feeder = ThreadPoolExecutor(max_workers=1, thread_name_prefix="feeder")
        self._reads: dict[Slot, Future[list[Read]]] = {}
        for slot in self._slots:
            reader.register(slot.memory)

    def close(self) -> None:
        """Stops the feeder thread. Blocks."""
        self._feeder.shutdown(cancel_futures=True)

    def _start_load(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> None:
        self._reads[slot] = self._feeder.submit(self._read_when_released, slot, unit, spans)

    def _read_when_released(self, slot: Slot, unit: Unit, spans: Sequence[range]) -> list[Read]:
        """Waits for the slot's release, and starts its reads. It runs on the feeder thread."""
        slot.released.sync()
        reads = []
        for span in spans:
            for path, offset, nbytes, target in unit.device_ranges(slot.memory, span):
                reads.append(self._reader.start(path, offset, nbytes, target))
        return reads

    def _wait_until_loaded(self, slot: Slot) -> None:
        for read in self._reads[slot].result():
            read.wait()
