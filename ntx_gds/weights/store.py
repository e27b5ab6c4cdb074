"""Loads units into their tiers, and leases them to a model that never learns where they were."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain, islice

from ntx_gds.backend.base import Backend
from ntx_gds.backend.files import Reader
from ntx_gds.backend.host import host_array
from ntx_gds.backend.tensor import Array, Tensor
from ntx_gds.report import Reporter
from ntx_gds.sizes import format_size
from ntx_gds.weights.placement import Placement, Tier
from ntx_gds.weights.ring import DiskRing, RamRing, Ring
from ntx_gds.weights.traffic import Traffic
from ntx_gds.weights.units import Unit


class WeightStore:
    """`units` must be used in order, pass after pass. The `fixed` ones are resident, and used at any time."""

    def __init__(self, backend: Backend, units: Sequence[Unit], fixed: Sequence[Unit], placement: Placement) -> None:
        self._backend, self._placement = backend, placement
        self._tiers: dict[Unit, Tier] = {
            **dict(zip(units, placement.tiers, strict=True)),
            **dict.fromkeys(fixed, "vram"),
        }
        self.resident = backend.alloc(placement.bytes_in["vram"])
        self._memory = {unit: self.resident.rows(at, unit.nbytes) for unit, at in self._packed("vram")}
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
        ranges = chain.from_iterable(unit.device_ranges(memory) for unit, memory in self._memory.items())
        for nbytes in reader.read_all(ranges):
            advance(nbytes)
        slots, slot_bytes = self._placement.slots, self._placement.slot_bytes
        if "ram" in slot_bytes:
            copies = self._load_ram(host_reader, advance, reporter)
            self._rings["ram"] = RamRing(self._backend, copies, slots, slot_bytes["ram"])
        if "disk" in slot_bytes:
            units = [unit for unit, _ in self._packed("disk")]
            self._rings["disk"] = disk = DiskRing(self._backend, reader, units, slots, slot_bytes["disk"])
            cleanup.callback(disk.close)

    def start_streaming(self) -> None:
        for ring in self._rings.values():
            ring.start()

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._tiers

    def is_resident(self, unit: Unit) -> bool:
        return unit in self._memory

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Ops queued inside see the unit. It may block on a disk read, and raises if that failed."""
        tier = self._tiers[unit]
        ring = self._rings.get(tier)
        tensors = unit.tensors((ring.acquire(unit) if ring else self._memory[unit]).address)
        yield tensors
        tensors.clear()
        if ring:
            ring.release()
            self.traffic.streamed_bytes[tier] += unit.nbytes

    def _packed(self, tier: Tier) -> list[tuple[Unit, int]]:
        units = [unit for unit, own in self._tiers.items() if own == tier]
        return list(zip(units, accumulate((unit.nbytes for unit in units), initial=0), strict=False))

    def _load_ram(
        self, reader: Reader[Array], advance: Callable[[float], None], reporter: Reporter
    ) -> dict[Unit, Array]:
        """Reading first faults the pages in on many threads; each unit is then pinned while the next are read."""
        arena = host_array(self._placement.bytes_in["ram"])
        copies = {unit: arena[at : at + unit.nbytes] for unit, at in self._packed("ram")}
        done = reader.read_all(chain.from_iterable(unit.host_ranges(memory) for unit, memory in copies.items()))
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
