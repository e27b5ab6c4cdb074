"""The weight store loads units into their tiers, and leases them to a model that sees no tier.

A part is *in place* while the pool holds it at the offset that the placement gave it. A rising
floor evicts parts, which are then streamed. After the floor has fallen, a part is streamed once
more, and is copied from its slot back into place.

Once the weights are loaded, only the compute stream touches the pool. The rings have buffers of
their own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.pinning import LatePinner, pinning
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.cores.split import RowSplitter, SplitPart
from ntx_gds.weights.placement import PlacedPart, Placement, Tier
from ntx_gds.weights.ring import DiskRing, RamRing, Ring
from ntx_gds.weights.traffic import Traffic
from ntx_gds.weights.units import Unit

# If all weights come from RAM, PCIe bounds a pass of up to so many rows, and the upload kernel pays
# although it slows compute. The limit shrinks with the share of the weights that come from RAM.
_MAX_PCIE_BOUND_ROWS = 384
# A pass of fewer rows than this computes no faster, because VRAM's bandwidth bounds it.
_MEMORY_BOUND_ROWS = 64


class WeightStore:
    """Holds a model's weights, apart from its embedding table and its routed experts.

    In a pass, `units` must be used in their order, because the rings load ahead. The pass may stop
    between any two. The `fixed` units, and any that are in place, may be used at any time.

    Args:
        pool: The whole VRAM pool, of which the store takes the placement's `pool_range`.
    """

    def __init__(
        self,
        backend: Backend,
        units: Sequence[Unit],
        fixed: Sequence[Unit],
        placement: Placement,
        pool: Tensor,
        reporter: Reporter,
    ) -> None:
        self.traffic = Traffic()
        self._backend = backend
        self._placement = placement
        self._reporter = reporter
        self._late_pinner = LatePinner(backend, reporter, "weights")
        self._units = units
        self._unit_indices = {unit: index for index, unit in enumerate(units)}
        self._unit_parts = [unit.parts if placement.splits_units else [unit] for unit in units]
        self._total_bytes = placement.total_bytes
        self._floor = 0

        self._rings: dict[Tier, Ring] = {}
        self._host_copies: dict[Unit, Array] = {}
        # For each tier and then each unit, these parts are not in place.
        self._streamed_parts: dict[Tier, list[list[Unit]]] = {
            tier: [[] for _ in units] for tier in placement.ring_bytes
        }
        self._streamed_bytes = dict.fromkeys(placement.ring_bytes, 0)

        self._placed: dict[Unit, PlacedPart] = {}  # in eviction order
        self._places: dict[Unit, Tensor] = {}  # of every part that has a place
        for placed in placement.parts:
            part = self._unit_parts[placed.unit_index][placed.part_index]
            self._placed[part] = placed
            if placed.offset >= 0:
                self._places[part] = pool.view(placed.offset, (part.nbytes,))
            else:
                self._start_streaming(part)

        # These are the tensors of each unit whose parts are all in place.
        self._in_place: dict[Unit, dict[str, Tensor]] = {}
        for unit in units:
            self._note_if_in_place(unit)
        offset = placement.pool_range.stop - placement.fixed_bytes
        for unit in fixed:
            self._places[unit] = pool.view(offset, (unit.nbytes,))
            self._in_place[unit] = unit.tensors(pool.address + offset)
            offset += unit.nbytes

    @property
    def is_streaming(self) -> bool:
        """Tells whether the next pass streams any part. If not, all addresses are constant."""
        return any(self._streamed_bytes.values())

    @property
    def streams_from_ram(self) -> bool:
        return self._streamed_bytes.get("ram", 0) > 0

    @property
    def units_in_place(self) -> frozenset[Unit]:
        return frozenset(self._in_place)

    def is_in_place(self, unit: Unit) -> bool:
        return unit in self._in_place

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._in_place or unit in self._unit_indices

    def load(
        self,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        cleanup: ExitStack,
    ) -> None:
        """Fills VRAM and RAM for a floor of 0. Blocks. Close `cleanup` before the readers."""
        reads = []
        for part, memory in self._places.items():
            reads.extend(part.device_ranges(memory))
        reads.sort(key=lambda read: read[:2])  # A drive is quickest in the order of its files.
        for nbytes in reader.read_all(reads):
            advance(nbytes)

        ring_bytes = self._placement.ring_bytes
        if "ram" in ring_bytes:
            self._load_ram(host_reader, advance)
            self._rings["ram"] = RamRing(
                self._backend, ring_bytes["ram"], self._streamed_parts["ram"], self._host_copies
            )
        if "disk" in ring_bytes:
            disk_ring = DiskRing(
                self._backend, ring_bytes["disk"], self._streamed_parts["disk"], reader
            )
            self._rings["disk"] = disk_ring
            cleanup.callback(disk_ring.close)

    def set_floor(self, nbytes: int) -> None:
        """Gives up the pool below this offset, and may use all above it. Call it between passes.

        The first eviction of a part whose home is RAM blocks while that RAM is pinned.
        """
        has_risen = nbytes > self._floor
        self._floor = nbytes
        if not has_risen:
            return
        for part, placed in self._placed.items():
            if placed.offset >= nbytes:
                break
            if not self._is_streamed(part):
                self._evict(part)

    def start_pass(self, num_rows: int, splitter: RowSplitter | None = None) -> None:
        """Has the rings load the first units of a pass. Call it after `set_floor`.

        With a `splitter`, the last rows of matrices in RAM stay there, for the CPU's cores.
        """
        if not self.is_streaming:
            return
        ram_ring = self._rings.get("ram")
        if isinstance(ram_ring, RamRing):
            uploaded_share = self._streamed_bytes["ram"] / self._total_bytes
            compute_rows = max(num_rows, _MEMORY_BOUND_ROWS)
            ram_ring.is_pcie_bound = compute_rows <= _MAX_PCIE_BOUND_ROWS * uploaded_share
            ram_ring.start_pass(partial(self._split, splitter) if splitter else None)
        if "disk" in self._rings:
            self._rings["disk"].start_pass()

    def take_timed_uploads(self) -> tuple[int, float]:
        """Returns the bytes and the seconds of some recent uploads in passes with a splitter."""
        ram_ring = self._rings.get("ram")
        return ram_ring.sampler.take() if isinstance(ram_ring, RamRing) else (0, 0.0)

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Yields the unit's tensors, which are valid only for ops that are queued inside the block.

        The caller must not change the dict. It may block on a disk read, and raises if that failed.
        """
        if unit in self._in_place:
            yield self._in_place[unit]
            return

        unit_index = self._unit_indices[unit]
        tiers = [tier for tier, parts in self._streamed_parts.items() if parts[unit_index]]
        slot_memory: dict[Unit, Tensor] = {}
        splits: dict[Unit, SplitPart] = {}
        for tier in tiers:
            slot_memory |= self._rings[tier].acquire(unit_index)
            splits |= self._rings[tier].acquired_splits
        tensors: dict[str, Tensor] = {}
        for part in self._unit_parts[unit_index]:
            memory = slot_memory.get(part) or self._places[part]
            tensors |= splits.get(part, part).tensors(memory.address)

        yield tensors

        for part, memory in slot_memory.items():
            if part in splits:
                self.traffic.cpu_bytes += splits[part].core_bytes
            elif self._placed[part].offset >= self._floor:
                self._put_back(part, memory)
        for tier in tiers:
            self.traffic.streamed_bytes[tier] += self._rings[tier].release()

    def _split(self, splitter: RowSplitter, part: Unit) -> SplitPart | None:
        if self._placed[part].offset >= self._floor:  # It goes back into place, so it comes whole.
            return None
        return splitter.split(part, self._host_copies[part])

    def _evict(self, part: Unit) -> None:
        placed = self._placed[part]
        if placed.home == "ram" and part not in self._host_copies:
            host_copy = self._late_pinner.allocate(part.nbytes)
            # This stream orders the download before the next owner's writes, and before uploads.
            self._backend.compute.download(self._places[part], host_copy)
            self._host_copies[part] = host_copy
        self._in_place.pop(self._units[placed.unit_index], None)
        self._start_streaming(part)

    def _start_streaming(self, part: Unit) -> None:
        placed = self._placed[part]
        self._streamed_parts[placed.home][placed.unit_index].append(part)
        self._streamed_bytes[placed.home] += part.nbytes

    def _put_back(self, part: Unit, slot_memory: Tensor) -> None:
        """Copies a part from its slot into place. Its RAM copy stays, for the next eviction."""
        placed = self._placed[part]
        self._backend.compute.copy(slot_memory, self._places[part])
        self._streamed_parts[placed.home][placed.unit_index].remove(part)
        self._streamed_bytes[placed.home] -= part.nbytes
        self._note_if_in_place(self._units[placed.unit_index])

    def _is_streamed(self, part: Unit) -> bool:
        placed = self._placed[part]
        streamed_parts = self._streamed_parts.get(placed.home)
        return streamed_parts is not None and part in streamed_parts[placed.unit_index]

    def _note_if_in_place(self, unit: Unit) -> None:
        parts = self._unit_parts[self._unit_indices[unit]]
        if any(self._is_streamed(part) for part in parts):
            return
        tensors: dict[str, Tensor] = {}
        for part in parts:
            tensors |= part.tensors(self._places[part].address)
        self._in_place[unit] = tensors

    def _load_ram(self, reader: Reader[Array], advance: Callable[[float], None]) -> None:
        """Reads the parts that are streamed from RAM at any floor, and pins them.

        Reading comes first, as it faults the pages in on many threads. Each part is then pinned
        while the next ones are read.
        """
        if not self._streamed_bytes["ram"]:
            return
        arena = host_array(self._streamed_bytes["ram"])
        offset = 0
        for part in chain.from_iterable(self._streamed_parts["ram"]):
            self._host_copies[part] = arena[offset : offset + part.nbytes]
            offset += part.nbytes
        reads = chain.from_iterable(
            part.host_ranges(memory) for part, memory in self._host_copies.items()
        )
        finished_reads = reader.read_all(reads)

        with pinning(self._backend) as pinner:
            for part, memory in self._host_copies.items():
                bytes_read = sum(islice(finished_reads, len(part.extents)))  # This waits for it.
                advance(bytes_read)
                pinner.pin(memory.reshape(1, -1))  # One copy may move the whole part.
        pinner.report(self._reporter, "weights")
