"""Owns the slots that hold experts in VRAM and in RAM, with one pool for each size of slot.

Here an expert's id counts across all layers: layer * n_expert + its index in the layer.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Upload
from ntx_gds.backend.ops.moe import (
    HOST_SLOT,
    OFFSETS,
    SLOT_ALIGNMENT,
    SLOT_START,
    ExpertTable,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import ALIGNMENT, Memory, Reader
from ntx_gds.sizes import round_up
from ntx_gds.weights.experts.eviction import NONE, SlotMap, lowest
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement, PoolLayout
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.units import Extent


class SlotPool:
    """Holds the slots of one size. Those in VRAM are numbered from the top down.

    Attributes:
        experts: The ids of all experts of this size.
        slot_starts: Where each slot is in VRAM, as the device's tables say it.
        host: The slots in RAM, as [slot, byte].
        mapped_host: The first of those as kernels see them, if they can.
        faster_upload: A stand-in for uploads from those, if it beats the copy engine.
    """

    def __init__(
        self, layout: PoolLayout, experts: Array, total_experts: int, vram: Tensor, host: Array
    ) -> None:
        self.layout = layout
        self.experts = experts
        self.vram = SlotMap(0, total_experts)
        self.ram = SlotMap(layout.ram_slots, total_experts)
        self.slot_starts: Array = np.array(layout.slot_offsets) // SLOT_ALIGNMENT
        self.device_slots = [vram.rows(offset, layout.slot_bytes) for offset in layout.slot_offsets]
        self.host = host.reshape(layout.ram_slots, layout.slot_bytes)
        self.mapped_host: Tensor | None = None
        self.faster_upload: Upload | None = None

    @property
    def ram_holds_all(self) -> bool:
        return self.ram.num_slots == self.layout.num_experts

    @property
    def host_tensor(self) -> Tensor:
        """Describes the slots in RAM, at the host's address."""
        return Tensor(self.host.ctypes.data, self.host.shape)

    def host_copy(self, expert: int) -> Array:
        """Returns the slot in RAM that holds the expert."""
        copy: Array = self.host[self.ram.expert_to_slot[expert]]
        return copy


class ExpertPools:
    """Makes all pools, and keeps the table in which kernels look up each expert's slots.

    `vram` is the whole VRAM pool. No slot in it may be used until its pool's map is resized.

    Attributes:
        locations: That table on the device, as int32 [expert, LOCATION_WORDS].
        n_expert: The number of experts in each layer.
        locations_are_stale: No kernel may read the table before `upload_locations`.
    """

    def __init__(
        self,
        backend: Backend,
        stacks: Sequence[ExpertStack],
        placement: ExpertPlacement,
        vram: Tensor,
        locations: Tensor,
    ) -> None:
        self._backend = backend
        self.vram = vram
        self.stacks = stacks
        self.layer_of = {stack: layer for layer, stack in enumerate(stacks)}
        self.locations = locations
        self.n_expert = stacks[0].n_expert
        self.locations_are_stale = True

        self.all = self._make_pools(placement)
        by_slot_bytes = {pool.layout.slot_bytes: pool for pool in self.all}
        self.by_layer = [by_slot_bytes[stack.slot_bytes] for stack in stacks]
        self._layer_locations = [
            locations.rows(layer * self.n_expert, self.n_expert) for layer in range(len(stacks))
        ]

    @cached_property
    def matrix_offsets(self) -> Array:
        """Returns where gate, up and down start in each expert's slot."""
        return np.concatenate([stack.layout.matrix_offsets for stack in self.stacks])

    @cached_property
    def extents(self) -> list[list[Extent]]:
        """Returns where each expert is in the files, and where that goes in its slot."""
        return [extents for stack in self.stacks for extents in stack.layout.extents]

    @cached_property
    def unit_bytes(self) -> list[int]:
        """Returns how much of its slot each expert takes."""
        return [nbytes for stack in self.stacks for nbytes in stack.layout.unit_bytes.tolist()]

    @property
    def ram_serves_every_miss(self) -> bool:
        """Tells whether RAM has a slot for each expert that VRAM may lack at any floor."""
        return all(pool.ram_holds_all or pool.layout.always_fits for pool in self.all)

    def device_ranges(self, expert: int, slot: Tensor) -> list[tuple[Path, int, int, Tensor]]:
        """Lists the reads that copy an expert to a slot in VRAM."""
        return [
            (path, file_offset, nbytes, slot.view(slot_offset, (round_up(nbytes, ALIGNMENT),)))
            for path, file_offset, nbytes, slot_offset in self.extents[expert]
        ]

    def expert_table(self, layer: int) -> ExpertTable:
        """Returns the table for a pass in which kernels fetch nothing."""
        return ExpertTable(self._layer_locations[layer], self.vram)

    def rank(self, scores: Array) -> dict[SlotPool, Array]:
        """Returns each pool's experts from the highest score down. Ties go to layers in turn."""
        ranking = {}
        for pool in self.all:
            index_in_layer = pool.experts % self.n_expert
            ranking[pool] = pool.experts[np.lexsort((index_in_layer, -scores[pool.experts]))]
        return ranking

    def refresh_locations(self) -> None:
        """Uploads the table if it is stale."""
        if self.locations_are_stale:
            self.upload_locations()

    def upload_locations(self) -> None:
        """Writes the host's slot maps to the device's table. Blocks."""
        locations = np.zeros(self.locations.shape, np.int32)
        locations[:, OFFSETS:] = self.matrix_offsets
        locations[:, SLOT_START] = NONE
        locations[:, HOST_SLOT] = NONE
        for pool in self.all:
            filled = np.flatnonzero(pool.vram.slot_to_expert != NONE)
            locations[pool.vram.slot_to_expert[filled], SLOT_START] = pool.slot_starts[filled]
            if pool.mapped_host:
                mapped = pool.ram.slot_to_expert[: pool.mapped_host.shape[0]]
                filled = np.flatnonzero(mapped != NONE)
                locations[mapped[filled], HOST_SLOT] = filled
        self._backend.from_host(locations, self.locations)
        self.locations_are_stale = False

    def fill_ram(self, wanted: Mapping[SlotPool, Array], reader: Reader[Array]) -> Iterator[int]:
        """Reads these experts into the last empty slots in RAM. Yields the bytes as they land."""
        reads: list[tuple[Path, int, int, Array]] = []
        for pool, experts in wanted.items():
            slots = pool.ram.empty_slots[::-1]
            for slot, expert in zip(slots.tolist(), experts.tolist(), strict=False):
                pool.ram.put(slot, expert)
                for path, file_offset, nbytes, slot_offset in self.extents[expert]:
                    reads.append((path, file_offset, nbytes, pool.host[slot, slot_offset:]))
        return reader.read_in_bulk(_in_file_order(reads))

    def fill_vram(
        self, wanted: Mapping[SlotPool, Array], scores: Array, reader: Reader[Tensor]
    ) -> Iterator[tuple[Tier, int]]:
        """Brings these experts into empty slots, or else into the coldest. Blocks.

        It yields the source and the size of each transfer. Whatever it evicts is not demoted. No
        queued work may use those slots.
        """
        reads: list[tuple[Path, int, int, Tensor]] = []
        for pool, experts in wanted.items():
            slots = np.sort(lowest(pool.vram.slot_scores(scores), len(experts)))
            for slot, expert in zip(slots.tolist(), experts.tolist(), strict=True):
                pool.vram.put(slot, expert)
                if expert in pool.ram:
                    self._backend.copy.upload(pool.host_copy(expert), pool.device_slots[slot])
                    yield "ram", self.unit_bytes[expert]
                else:
                    reads += self.device_ranges(expert, pool.device_slots[slot])
        for nbytes in reader.read_all(_in_file_order(reads)):
            yield "disk", nbytes
        self._backend.copy.sync()

    def _make_pools(self, placement: ExpertPlacement) -> list[SlotPool]:
        """Lays the pools end to end in RAM, which takes no memory until it is written."""
        host = host_array(placement.ram_bytes)
        slot_bytes_by_expert = np.repeat([stack.slot_bytes for stack in self.stacks], self.n_expert)
        total_experts = len(slot_bytes_by_expert)
        pools = []
        for layout in placement.pools:
            experts = np.flatnonzero(slot_bytes_by_expert == layout.slot_bytes)
            host_bytes = layout.ram_slots * layout.slot_bytes
            pools.append(SlotPool(layout, experts, total_experts, self.vram, host[:host_bytes]))
            host = host[host_bytes:]
        return pools


def _in_file_order(
    reads: list[tuple[Path, int, int, Memory]],
) -> list[tuple[Path, int, int, Memory]]:
    # Paths are slow to compare, and their strings are not.
    return sorted(reads, key=lambda read: (str(read[0]), read[1]))
