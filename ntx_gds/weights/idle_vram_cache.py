"""The idle VRAM cache keeps streamed weights in memory that is reserved for something else.

Such a *region* is a scratch buffer or a part of the KV cache. Its owner uses it from the start, so
its end is often idle. Weights that are cached there need not cross their link in each pass. All
copies go on the compute stream, so they are ordered with the owner's work.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.backend.base import Stream
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.sizes import ceil_div, round_up
from ntx_gds.weights.units import Unit


@dataclass(eq=False)
class _Entry:
    """Assigns a span of a region to a span of a unit. Both spans fill from their ends."""

    region: int
    region_end: int
    unit_end: int
    nbytes: int
    idle_bytes: int = 0  # The region's owner leaves so many bytes at the end alone.
    cached_bytes: int = 0  # Of those, so many at the end hold the unit's bytes.


class _Unassigned(NamedTuple):
    """Stands for the first `nbytes` of a region, which no entry has yet."""

    region: int
    nbytes: int


class IdleVramCache:
    """Assigns the regions to units once, and then caches as much as each pass leaves idle.

    Each group of units gets what the groups before it have left. Its units share that in
    proportion to their sizes, so that their link is busy throughout a pass.
    """

    def __init__(
        self, stream: Stream, regions: Sequence[Tensor], groups: Sequence[Sequence[Unit]]
    ) -> None:
        self._stream = stream
        self._regions = regions
        # A unit's entries are in the order of its bytes.
        self._entries: defaultdict[Unit, list[_Entry]] = defaultdict(list)

        unassigned: deque[_Unassigned] = deque()
        for index, region in enumerate(regions):
            if region.nbytes >= ALIGNMENT:
                unassigned.append(_Unassigned(index, region.nbytes))
        for units in groups:
            unassigned_blocks = sum(span.nbytes // ALIGNMENT for span in unassigned)
            group_bytes = sum(unit.nbytes for unit in units)
            for unit in units:
                share_bytes = ceil_div(unassigned_blocks * unit.nbytes, group_bytes) * ALIGNMENT
                self._assign(unit, min(unit.nbytes, share_bytes), unassigned)

    @property
    def cached_bytes(self) -> int:
        return sum(entry.cached_bytes for entries in self._entries.values() for entry in entries)

    def set_busy_bytes(self, busy_bytes: Sequence[int]) -> None:
        """Gives up the first bytes of each region, which its owner may write from now on.

        No unit with an entry may be between `missing_spans` and `complete_slot`, since its slot
        would then lack the bytes that are given up.
        """
        for entries in self._entries.values():
            for entry in entries:
                region_start = entry.region_end - entry.nbytes
                overlap = max(busy_bytes[entry.region] - region_start, 0)
                entry.idle_bytes = max(entry.nbytes - round_up(overlap, ALIGNMENT), 0)
                entry.cached_bytes = min(entry.cached_bytes, entry.idle_bytes)

    def missing_spans(self, unit: Unit) -> list[range]:
        """Returns the aligned spans of the unit that are not cached, and so must cross a link."""
        spans = []
        start = 0
        for entry in self._entries.get(unit, ()):
            if entry.cached_bytes:
                spans.append(range(start, entry.unit_end - entry.cached_bytes))
                start = entry.unit_end
        spans.append(range(start, unit.nbytes))
        return [span for span in spans if span]

    def complete_slot(self, unit: Unit, slot: Tensor) -> None:
        """Copies the cached bytes into a slot that has the missing spans.

        Then it caches as much more of the unit as there is idle memory for.
        """
        for entry in self._entries.get(unit, ()):
            region = self._regions[entry.region]
            cached_bytes = entry.cached_bytes
            if cached_bytes:
                source = region.view(entry.region_end - cached_bytes, (cached_bytes,))
                target = slot.view(entry.unit_end - cached_bytes, (cached_bytes,))
                self._stream.copy(source, target)

            new_bytes = entry.idle_bytes - cached_bytes
            if new_bytes:
                source = slot.view(entry.unit_end - entry.idle_bytes, (new_bytes,))
                target = region.view(entry.region_end - entry.idle_bytes, (new_bytes,))
                self._stream.copy(source, target)
                entry.cached_bytes = entry.idle_bytes

    def _assign(self, unit: Unit, nbytes: int, unassigned: deque[_Unassigned]) -> None:
        """Makes entries for the unit's first `nbytes`, from the ends of the unassigned spans."""
        unit_end = nbytes
        while unit_end and unassigned:
            region, region_end = unassigned.popleft()
            entry_bytes = min(unit_end, region_end - region_end % ALIGNMENT)
            self._entries[unit].insert(0, _Entry(region, region_end, unit_end, entry_bytes))
            unit_end -= entry_bytes
            bytes_left = region_end - entry_bytes
            if bytes_left >= ALIGNMENT:
                unassigned.appendleft(_Unassigned(region, bytes_left))
