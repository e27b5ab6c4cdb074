"""Loads units into their tiers, and leases them to a model that never learns where they were."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain, islice

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.sizes import format_size
from ntx_gds.weights.idle_vram_cache import IdleVramCache
from ntx_gds.weights.placement import STREAMED, Placement, Tier
from ntx_gds.weights.ring import DiskRing, RamRing, Ring
from ntx_gds.weights.split import parts_of
from ntx_gds.weights.traffic import Traffic
from ntx_gds.weights.units import Unit

# The first is the most rows beside which the faster upload pays, if all weights come from RAM; it shrinks with their
# share. A pass of fewer rows than the second is no quicker for it.
_LINK_BOUND_ROWS, _MEMORY_BOUND_ROWS = 384, 64


class WeightStore:
    """`units` must be used in order, pass after pass. The `fixed` ones are resident, and used at any time."""

    def __init__(
        self, backend: Backend, units: Sequence[Unit], fixed: Sequence[Unit], placement: Placement
    ) -> None:
        self._backend, self._placement = backend, placement
        self._parts = {
            unit: parts_of(unit, tier, placement)
            for unit, tier in zip(units, placement.tiers, strict=True)
        }
        self._parts |= {unit: {unit: "vram"} for unit in fixed}
        self._tiers = {part: tier for parts in self._parts.values() for part, tier in parts.items()}
        self.resident = backend.alloc(placement.bytes_in["vram"])
        self._memory = {
            unit: self.resident.rows(at, unit.nbytes) for unit, at in self._packed("vram")
        }
        self._rings: dict[Tier, Ring] = {}
        self.traffic = Traffic()

    def load(
        self,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
        cleanup: ExitStack,
    ) -> None:
        """Blocks until VRAM and RAM are filled. `cleanup` must be closed before the readers."""
        ranges = chain.from_iterable(
            unit.device_ranges(memory) for unit, memory in self._memory.items()
        )
        for nbytes in reader.read_all(ranges):
            advance(nbytes)
        slots, slot_bytes = self._placement.slots, self._placement.slot_bytes
        if "ram" in slot_bytes:
            copies = self._load_ram(host_reader, advance, reporter)
            self._rings["ram"] = RamRing(self._backend, copies, slots, slot_bytes["ram"])
        if "disk" in slot_bytes:
            units = [unit for unit, _ in self._packed("disk")]
            self._rings["disk"] = disk = DiskRing(
                self._backend, reader, units, slots, slot_bytes["disk"]
            )
            cleanup.callback(disk.close)

    def start_streaming(self, lendable: Sequence[Tensor]) -> None:
        """The slowest link gets the first loans."""
        borrowers = [
            self._rings[tier].borrowers for tier in reversed(STREAMED) if tier in self._rings
        ]
        self._loans = IdleVramCache(self._backend.compute, lendable, borrowers)
        for ring in self._rings.values():
            ring.start(self._loans)

    def start_pass(self, rows: int, busy_bytes: Sequence[int]) -> None:
        """With how much of each lendable region the pass may write."""
        self._loans.offer(busy_bytes)
        if isinstance(ring := self._rings.get("ram"), RamRing):
            held = self._placement.bytes_in
            share = (held["ram"] - self._loans.held_bytes) / sum(held.values())
            ring.is_bottleneck = max(rows, _MEMORY_BOUND_ROWS) <= _LINK_BOUND_ROWS * share

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._parts

    def is_resident(self, unit: Unit) -> bool:
        return all(part in self._memory for part in self._parts[unit])

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Ops queued inside see the unit. It may block on a disk read, and raises if that failed."""
        parts, tensors = self._parts[unit].items(), dict[str, Tensor]()
        for part, tier in parts:
            tensors |= part.tensors(
                (self._memory[part] if tier == "vram" else self._rings[tier].acquire(part)).address
            )
        yield tensors
        tensors.clear()
        for _, tier in parts:
            if tier != "vram":
                self.traffic.streamed_bytes[tier] += self._rings[tier].release()

    def _packed(self, tier: Tier) -> list[tuple[Unit, int]]:
        units = [unit for unit, own in self._tiers.items() if own == tier]
        return list(
            zip(units, accumulate((unit.nbytes for unit in units), initial=0), strict=False)
        )

    def _load_ram(
        self, reader: Reader[Array], advance: Callable[[float], None], reporter: Reporter
    ) -> dict[Unit, Array]:
        """Reading first faults the pages in on many threads; each unit is then pinned while the next are read."""
        arena = host_array(self._placement.bytes_in["ram"])
        copies = {unit: arena[at : at + unit.nbytes] for unit, at in self._packed("ram")}
        done = reader.read_all(
            chain.from_iterable(unit.host_ranges(memory) for unit, memory in copies.items())
        )
        unpinned = 0
        for unit, memory in copies.items():
            advance(sum(islice(done, len(unit.extents))))
            if unpinned or not self._backend.pin(memory):
                unpinned += unit.nbytes
        if unpinned:
            reporter.warn(
                f"The driver refused to pin {format_size(unpinned)} of {format_size(arena.nbytes)}. That part is "
                "copied through the driver's small staging buffers, which is slower. Lower --ram to avoid it."
            )
        return copies
