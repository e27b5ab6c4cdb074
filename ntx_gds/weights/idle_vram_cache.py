"""Keeps streamed bytes in VRAM that is set aside for something else, for as long as that stands idle.

A region's owner uses it from its start, and lends its end. Copies go by the compute stream, in order with its work.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from ntx_gds.backend.base import Stream
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.sizes import ceil_div, round_up
from ntx_gds.weights.units import Unit


@dataclass(eq=False)
class _Loan:
    """A span of a region, for a span of a unit."""

    region: int
    region_end: int
    unit_end: int
    nbytes: int
    free: int = 0  # of its last bytes
    held: int = 0  # of those, the last that have the unit's bytes


class IdleVramCache:
    """Each group of units shares evenly what the groups before it have left, so its link is busy throughout a pass."""

    def __init__(
        self, stream: Stream, regions: Sequence[Tensor], groups: Sequence[Sequence[Unit]]
    ) -> None:
        self._stream, self._regions, self._loans = (
            stream,
            regions,
            defaultdict[Unit, list[_Loan]](list),
        )
        left = deque(
            (number, region.nbytes)
            for number, region in enumerate(regions)
            if region.nbytes >= ALIGNMENT
        )
        for units in groups:
            blocks, wanted = (
                sum(end // ALIGNMENT for _, end in left),
                sum(unit.nbytes for unit in units),
            )
            for unit in units:
                unit_end = min(unit.nbytes, ceil_div(blocks * unit.nbytes, wanted) * ALIGNMENT)
                while unit_end and left:
                    number, end = left.popleft()
                    nbytes = min(unit_end, end - end % ALIGNMENT)
                    self._loans[unit].insert(0, _Loan(number, end, unit_end, nbytes))
                    unit_end -= nbytes
                    if end - nbytes >= ALIGNMENT:
                        left.appendleft((number, end - nbytes))

    @property
    def held_bytes(self) -> int:
        return sum(loan.held for loans in self._loans.values() for loan in loans)

    def offer(self, busy_bytes: Sequence[int]) -> None:
        """What each region's owner may write from now on. No unit may be between `missing` and `complete`."""
        for loans in self._loans.values():
            for loan in loans:
                short = round_up(
                    max(busy_bytes[loan.region] - loan.region_end + loan.nbytes, 0), ALIGNMENT
                )
                loan.free = max(loan.nbytes - short, 0)
                loan.held = min(loan.held, loan.free)

    def missing(self, unit: Unit) -> list[range]:
        """The unit's bytes that must cross a link. They are aligned."""
        spans, start = [], 0
        for loan in self._loans.get(unit, ()):
            if loan.held:
                spans.append(range(start, loan.unit_end - loan.held))
                start = loan.unit_end
        return [span for span in (*spans, range(start, unit.nbytes)) if span]

    def complete(self, unit: Unit, slot: Tensor) -> None:
        """Adds what is held to a slot that has what was missing, and keeps as much more as is free."""
        for loan in self._loans.get(unit, ()):
            region, held, more = self._regions[loan.region], loan.held, loan.free - loan.held
            if held:
                self._stream.copy(
                    region.view(loan.region_end - held, (held,)),
                    slot.view(loan.unit_end - held, (held,)),
                )
            if more:
                start, to = loan.unit_end - loan.free, loan.region_end - loan.free
                self._stream.copy(slot.view(start, (more,)), region.view(to, (more,)))
                loan.held = loan.free
