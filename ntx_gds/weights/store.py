"""The weight store loads units into their tiers, and leases them to a model that sees no tier."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.pinning import pinning
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.idle_vram_cache import IdleVramCache
from ntx_gds.weights.placement import STREAMED, Placement, Tier
from ntx_gds.weights.ring import DiskRing, RamRing, Ring
from ntx_gds.weights.split import parts_of
from ntx_gds.weights.traffic import Traffic
from ntx_gds.weights.units import Unit

# If all weights come from RAM, PCIe bounds a pass of up to so many rows, and the upload kernel pays
# although it slows compute. The limit shrinks with the share of the weights that come from RAM.
_MAX_PCIE_BOUND_ROWS = 384
# A pass of fewer rows than this computes no faster, because VRAM's bandwidth bounds it.
_MEMORY_BOUND_ROWS = 64


class WeightStore:
    """Holds a model's weights, apart from its embedding table and its routed experts.

    `units` must be used in their order, pass after pass, because the rings load ahead. The `fixed`
    units are resident, and may be used at any time.
    """

    def __init__(
        self, backend: Backend, units: Sequence[Unit], fixed: Sequence[Unit], placement: Placement
    ) -> None:
        self._backend = backend
        self._placement = placement
        self._rings: dict[Tier, Ring] = {}
        self.traffic = Traffic()

        # A unit is its own only part, unless it is split at tensor level.
        self._parts: dict[Unit, dict[Unit, Tier]] = {}
        for unit, tier in zip(units, placement.tiers, strict=True):
            self._parts[unit] = parts_of(unit, tier, placement)
        for unit in fixed:
            self._parts[unit] = {unit: "vram"}

        self.resident = backend.alloc(placement.bytes_in["vram"])
        self._resident_memory: dict[Unit, Tensor] = {}
        for part, offset in self._offsets_in("vram").items():
            self._resident_memory[part] = self.resident.rows(offset, part.nbytes)

    def load(
        self,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
        cleanup: ExitStack,
    ) -> None:
        """Fills VRAM and RAM, and makes the rings. Blocks. Close `cleanup` before the readers."""
        reads = chain.from_iterable(
            part.device_ranges(memory) for part, memory in self._resident_memory.items()
        )
        for nbytes in reader.read_all(reads):
            advance(nbytes)

        num_slots = self._placement.num_slots
        slot_bytes = self._placement.slot_bytes
        if "ram" in slot_bytes:
            host_copies = self._load_ram(host_reader, advance, reporter)
            self._rings["ram"] = RamRing(self._backend, host_copies, num_slots, slot_bytes["ram"])
        if "disk" in slot_bytes:
            parts = list(self._offsets_in("disk"))
            disk_ring = DiskRing(self._backend, reader, parts, num_slots, slot_bytes["disk"])
            self._rings["disk"] = disk_ring
            cleanup.callback(disk_ring.close)

    def start_streaming(self, idle_regions: Sequence[Tensor]) -> None:
        """Starts the rings. They cache weights in `idle_regions`, the slowest link first."""
        slowest_first = [self._rings[tier] for tier in reversed(STREAMED) if tier in self._rings]
        groups = [ring.cacheable_units for ring in slowest_first]
        self._idle_vram_cache = IdleVramCache(self._backend.compute, idle_regions, groups)
        for ring in self._rings.values():
            ring.start(self._idle_vram_cache)

    def start_pass(self, num_rows: int, busy_bytes: Sequence[int]) -> None:
        """Prepares for a pass that may write the first `busy_bytes` of each idle region."""
        self._idle_vram_cache.set_busy_bytes(busy_bytes)
        ram_ring = self._rings.get("ram")
        if isinstance(ram_ring, RamRing):
            bytes_in = self._placement.bytes_in
            uploaded_bytes = bytes_in["ram"] - self._idle_vram_cache.cached_bytes
            uploaded_share = uploaded_bytes / sum(bytes_in.values())
            compute_rows = max(num_rows, _MEMORY_BOUND_ROWS)
            ram_ring.is_pcie_bound = compute_rows <= _MAX_PCIE_BOUND_ROWS * uploaded_share

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._parts

    def is_resident(self, unit: Unit) -> bool:
        return all(part in self._resident_memory for part in self._parts[unit])

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Yields the unit's tensors, which are valid only for ops that are queued inside the block.

        It may block on a disk read, and raises if that read failed.
        """
        parts = self._parts[unit]
        tensors: dict[str, Tensor] = {}
        for part, tier in parts.items():
            if tier == "vram":
                memory = self._resident_memory[part]
            else:
                memory = self._rings[tier].acquire(part)
            tensors |= part.tensors(memory.address)

        yield tensors

        tensors.clear()
        for tier in parts.values():
            if tier != "vram":
                self.traffic.streamed_bytes[tier] += self._rings[tier].release()

    def _offsets_in(self, tier: Tier) -> dict[Unit, int]:
        """Lays a tier's parts end to end, in the order of use. Returns the offset of each."""
        offsets = {}
        next_offset = 0
        for parts in self._parts.values():
            for part, part_tier in parts.items():
                if part_tier == tier:
                    offsets[part] = next_offset
                    next_offset += part.nbytes
        return offsets

    def _load_ram(
        self, reader: Reader[Array], advance: Callable[[float], None], reporter: Reporter
    ) -> dict[Unit, Array]:
        """Reads the RAM tier's parts, and pins them. Returns the memory of each.

        Reading comes first, as it faults the pages in on many threads. Each part is then pinned
        while the next ones are read.
        """
        arena = host_array(self._placement.bytes_in["ram"])
        host_copies = {}
        for part, offset in self._offsets_in("ram").items():
            host_copies[part] = arena[offset : offset + part.nbytes]
        reads = chain.from_iterable(
            part.host_ranges(memory) for part, memory in host_copies.items()
        )
        finished_reads = reader.read_all(reads)

        with pinning(self._backend) as pinner:
            for part, memory in host_copies.items():
                bytes_read = sum(islice(finished_reads, len(part.extents)))  # This waits for it.
                advance(bytes_read)
                pinner.pin(memory.reshape(1, -1))  # One copy may move the whole part.
        pinner.report(reporter, "weights")
        return host_copies
