"""A ring streams one tier's parts through a buffer in VRAM, ahead of the kernels that use them.

Every pass uses the units in the same order, so a ring always knows what to load next. Each unit's
streamed parts get a *slot*, which is a span of the buffer of just their size. The slots form a
queue. `acquire` gives the slot at the head, once its parts have arrived. `release` frees it, and
loads further slots. After the last unit comes the first again, so loading runs on into the next
pass.

The newest slot may overlap older ones. Its free bytes load at once, and the others as the older
slots are released. So the link has work even if the buffer cannot hold two whole slots.

Two fences guard each byte:
- *loaded*: no kernel may read a slot before its parts have arrived.
- *released*: no load may overwrite a slot before its last kernel has run. Kernels are only queued
  when `release` is called, so each load first waits for all that the compute stream has queued.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Event, Upload
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Read, Reader
from ntx_gds.weights.cores.split import Piece, SplitPart
from ntx_gds.weights.cores.upload_sampler import UploadSampler
from ntx_gds.weights.units import Unit

# It says how a part is split between the link and the CPU's cores, if it is.
Split = Callable[[Unit], SplitPart | None]


@dataclass(eq=False)
class _Slot:
    """Holds the streamed parts of one unit, end to end. Its ranges are addresses."""

    unit_index: int
    parts: dict[Unit, Tensor]
    splits: dict[Unit, SplitPart]  # The slot has only the link's bytes of these parts.
    span: range
    unstarted: range  # Older slots still occupy these bytes, so their load has not started.


class _Load(NamedTuple):
    """Asks for an aligned span of a part's bytes. The whole part belongs at `memory`."""

    part: Unit
    span: range
    memory: Tensor


class Ring(ABC):
    """Keeps the queue of slots. A subclass moves the bytes, and observes both fences.

    `streamed_parts` has a list for each unit, in the order of use, of the parts that this ring
    streams. Its owner may add parts between passes, and must then call `start_pass`. It may remove
    a unit's parts while that unit is acquired.
    """

    def __init__(
        self, backend: Backend, nbytes: int, streamed_parts: Sequence[Sequence[Unit]]
    ) -> None:
        self._backend = backend
        self._buffer = backend.alloc(nbytes)
        self._streamed_parts = streamed_parts
        self._queue: deque[_Slot] = deque()
        self._next_unit_index = 0  # The search for the next slot's unit starts here.
        self._split: Split | None = None

    def start_pass(self, split: Split | None = None) -> None:
        """Makes the first streamed unit the next one, and loads ahead from there.

        It keeps the slots that are still right. Others are left from a pass that was stopped, or
        from before more parts were streamed. Dropping those may block on a disk read.

        Only a ring in RAM can `split` the parts of new slots. Older slots keep their own splits.
        """
        self._split = split
        num_kept = 0
        self._next_unit_index = 0
        for slot, unit_index in zip(self._queue, self._streamed_units(0), strict=False):
            wanted_parts = self._streamed_parts[unit_index]
            if list(slot.parts) != list(wanted_parts) or (slot.splits and not split):
                break
            num_kept += 1
            self._next_unit_index = unit_index + 1
        while len(self._queue) > num_kept:
            self._drop(self._queue.pop())
        self._load_ahead()

    def acquire(self, unit_index: int) -> dict[Unit, Tensor]:
        """Returns the memory of the next unit's parts, which kernels queued from now on can use."""
        slot = self._queue[0]
        assert slot.unit_index == unit_index, f"unit {unit_index} was used out of order"
        self._wait_until_loaded(slot)
        return slot.parts

    @property
    def acquired_splits(self) -> Mapping[Unit, SplitPart]:
        """Returns the layouts of those of the acquired parts that are split."""
        return self._queue[0].splits

    def release(self) -> int:
        """Reuses the acquired slot once the kernels queued so far have run. Returns its size."""
        slot = self._queue.popleft()
        self._load_ahead()
        return len(slot.span)

    def _load_ahead(self) -> None:
        """Starts loads until the buffer is full, or until every streamed unit has a slot."""
        queue = self._queue
        if queue and queue[-1].unstarted:
            self._load_free_bytes(queue[-1])
        for unit_index in self._streamed_units(self._next_unit_index):
            if queue and (queue[-1].unstarted or queue[0].unit_index == unit_index):
                return
            queue.append(self._new_slot(unit_index))
            self._next_unit_index = unit_index + 1
            self._load_free_bytes(queue[-1])

    def _streamed_units(self, first: int) -> Iterator[int]:
        """Yields the index of each unit that has streamed parts, from `first` round to it again."""
        num_units = len(self._streamed_parts)
        for step in range(num_units):
            unit_index = (first + step) % num_units
            if self._streamed_parts[unit_index]:
                yield unit_index

    def _new_slot(self, unit_index: int) -> _Slot:
        parts = self._streamed_parts[unit_index]
        splits = {}
        for part in parts:
            split = self._split(part) if self._split else None
            if split:
                splits[part] = split
        sizes = [splits.get(part, part).nbytes for part in parts]
        nbytes = sum(sizes)
        start = self._next_address(nbytes)
        memories = {}
        address = start
        for part, size in zip(parts, sizes, strict=True):
            memories[part] = Tensor(address, (size,))
            address += size
        span = range(start, start + nbytes)
        return _Slot(unit_index, memories, splits, span, unstarted=span)

    def _next_address(self, nbytes: int) -> int:
        """Places a slot after the newest one, or else at whichever end has more room."""
        buffer_start = self._buffer.address
        buffer_end = buffer_start + self._buffer.nbytes
        if not self._queue:
            return buffer_start
        newest = self._queue[-1].span
        room_before = newest.start - buffer_start
        room_after = buffer_end - newest.stop
        if nbytes <= room_after:
            return newest.stop
        return buffer_start if room_before >= room_after else buffer_end - nbytes

    def _load_free_bytes(self, slot: _Slot) -> None:
        """Starts to load the bytes at both ends of the newest slot that no older slot occupies."""
        unstarted = slot.unstarted
        overlaps = [_overlap(unstarted, older.span) for older in self._queue if older is not slot]
        occupied_start = min((span.start for span in overlaps if span), default=unstarted.stop)
        occupied_stop = max((span.stop for span in overlaps if span), default=unstarted.stop)
        slot.unstarted = range(occupied_start, occupied_stop)

        loads = []
        for free in (range(unstarted.start, occupied_start), range(occupied_stop, unstarted.stop)):
            for part, memory in slot.parts.items():
                free_in_part = range(free.start - memory.address, free.stop - memory.address)
                span = _overlap(free_in_part, range(memory.nbytes))
                if span:
                    loads.append(_Load(part, span, memory))
        if loads:
            self._start_loads(slot, loads)

    @abstractmethod
    def _start_loads(self, slot: _Slot, loads: Sequence[_Load]) -> None:
        """Runs the loads after all that the compute stream has queued. It does not wait."""

    @abstractmethod
    def _wait_until_loaded(self, slot: _Slot) -> None:
        """Orders all later work on the compute stream after the slot's loads."""

    @abstractmethod
    def _drop(self, slot: _Slot) -> None:
        """Orders all later loads after those of a slot that will not be used."""


class RamRing(Ring):
    """Uploads parts from RAM. Streams and events do all the ordering, so the host never waits.

    A part's entry in `host_copies` may still be filling, by a download on the compute stream.
    """

    def __init__(
        self,
        backend: Backend,
        nbytes: int,
        streamed_parts: Sequence[Sequence[Unit]],
        host_copies: Mapping[Unit, Array],
    ) -> None:
        super().__init__(backend, nbytes, streamed_parts)
        self._host_copies = host_copies
        self._released = backend.event()
        self._loaded = [backend.event() for _ in streamed_parts]  # A unit has at most one slot.
        # The upload kernel slows compute, so it is used only while PCIe bounds the pass.
        self.is_pcie_bound = True
        self.sampler = UploadSampler(backend)  # It times the link while the cores take part.

    @cached_property
    def _upload_kernel(self) -> Upload | None:
        """Blocks, and overwrites the buffer. So it must be asked for before the first load."""
        largest_copy = max(self._host_copies.values(), key=len)
        return self._backend.faster_upload(largest_copy, self._buffer)

    def _start_loads(self, slot: _Slot, loads: Sequence[_Load]) -> None:
        copy_stream = self._backend.copy
        upload_kernel = self._upload_kernel
        upload = upload_kernel if upload_kernel and self.is_pcie_bound else copy_stream.upload

        self._backend.compute.record(self._released)
        copy_stream.wait(self._released)
        nbytes = sum(len(load.span) for load in loads)
        with self.sampler.timing(nbytes) if self._split else nullcontext():
            for load in loads:
                for source, target in self._copies(load, slot.splits.get(load.part)):
                    upload(source, target)
        copy_stream.record(self._loaded[slot.unit_index])

    def _copies(self, load: _Load, split: SplitPart | None) -> Iterator[tuple[Array, Tensor]]:
        """Yields the source and the target of each upload that a load takes."""
        host_copy = self._host_copies[load.part]
        pieces = split.pieces if split else [Piece(0, 0, load.part.nbytes)]
        for host_offset, slot_offset, nbytes in pieces:
            span = _overlap(load.span, range(slot_offset, slot_offset + nbytes))
            if span:
                start = host_offset + span.start - slot_offset
                yield (
                    host_copy[start : start + len(span)],
                    load.memory.view(span.start, (len(span),)),
                )

    def _wait_until_loaded(self, slot: _Slot) -> None:
        self._backend.compute.wait(self._loaded[slot.unit_index])

    def _drop(self, slot: _Slot) -> None:
        """Does nothing, because all uploads run on one stream."""


class DiskRing(Ring):
    """Reads parts from their files. Close it before the reader.

    A file read ignores stream order, so both fences are waits on the host. A feeder thread waits
    for each release and then starts the reads, and `acquire` blocks until they have ended.
    """

    def __init__(
        self,
        backend: Backend,
        nbytes: int,
        streamed_parts: Sequence[Sequence[Unit]],
        reader: Reader[Tensor],
    ) -> None:
        super().__init__(backend, nbytes, streamed_parts)
        self._reader = reader
        self._feeder = ThreadPoolExecutor(max_workers=1, thread_name_prefix="feeder")
        self._reads: dict[_Slot, list[Future[list[Read]]]] = {}
        # An event may be recorded again only after the feeder has waited for it.
        self._spare_events: deque[Event] = deque()
        reader.register(self._buffer)

    def close(self) -> None:
        """Stops the feeder thread. Blocks."""
        self._feeder.shutdown(cancel_futures=True)

    def _start_loads(self, slot: _Slot, loads: Sequence[_Load]) -> None:
        released = self._spare_events.pop() if self._spare_events else self._backend.event()
        self._backend.compute.record(released)
        reads = self._feeder.submit(self._read_when_released, released, loads)
        self._reads.setdefault(slot, []).append(reads)

    def _read_when_released(self, released: Event, loads: Sequence[_Load]) -> list[Read]:
        """Waits for the event, and starts the reads. It runs on the feeder thread."""
        released.sync()
        self._spare_events.append(released)
        reads = []
        for part, span, memory in loads:
            for path, offset, nbytes, target in part.device_ranges(memory, span):
                reads.append(self._reader.start(path, offset, nbytes, target))
        return reads

    def _wait_until_loaded(self, slot: _Slot) -> None:
        for reads in self._reads.pop(slot, []):
            for read in reads.result():
                read.wait()

    def _drop(self, slot: _Slot) -> None:
        self._wait_until_loaded(slot)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
