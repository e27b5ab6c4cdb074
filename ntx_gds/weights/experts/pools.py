"""Owns the slots that hold experts in VRAM and in RAM, with one pool for each size of slot.

Here an expert's id counts across all layers: layer * n_expert + its index in the layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import HOST_SLOT, LOCATION_WORDS, OFFSETS, SLOT, ExpertTable
from ntx_gds.backend.pinning import pinning
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.experts.eviction import SlotMap
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import MIN_VRAM_SLOTS, ExpertPlacement, PoolSizes
from ntx_gds.weights.units import Unit

_path_and_offset = itemgetter(0, 1)  # These lead each range that a reader takes.
_HOST_FETCHES = "the host fetches experts, layer by layer"
_MIN_EVICTABLE_SHARE = 0.25  # of a pool's slots in VRAM


class SlotPool:
    """Holds the slots of one size. `device` and `host` are both [slot, byte]."""

    def __init__(self, sizes: PoolSizes, total_experts: int, device: Tensor, host: Array) -> None:
        self.sizes = sizes
        self.vram = SlotMap(sizes.vram_slots, total_experts)
        self.ram = SlotMap(sizes.ram_slots, total_experts)
        self.device = device.view(0, (sizes.vram_slots, sizes.slot_bytes))
        self.host = host.reshape(sizes.ram_slots, sizes.slot_bytes)
        self.mapped_host: Tensor | None = None  # It is `host` as kernels see it, if they can.

    def device_slot(self, slot: int) -> Tensor:
        return self.device.view(slot * self.sizes.slot_bytes, (self.sizes.slot_bytes,))


@dataclass
class _InitialFill:
    """Lists the transfers that fill an empty cache, each as a source and its slot."""

    disk_to_vram: list[tuple[Unit, Tensor]] = field(default_factory=list)
    disk_to_ram: list[tuple[Unit, Array]] = field(default_factory=list)
    ram_to_vram: list[tuple[Array, Tensor]] = field(default_factory=list)


class ExpertPools:
    """Allocates all pools, and keeps the table in which kernels look up each expert's slots.

    Attributes:
        locations: That table on the device, as int32 [expert, LOCATION_WORDS].
        n_expert: The number of experts in each layer.
        is_host_mapped: Every expert that VRAM may lack has a permanent slot in RAM, and kernels
            can read it there.
    """

    def __init__(
        self,
        backend: Backend,
        stacks: Sequence[ExpertStack],
        placement: ExpertPlacement,
        locations: Tensor,
    ) -> None:
        self._backend = backend
        self.stacks = stacks
        self.locations = locations
        self.n_expert = stacks[0].n_expert
        self.is_host_mapped = False
        self.device = backend.alloc(placement.bytes_in("vram"))
        self._host = host_array(placement.ram_bytes)

        self.all = self._make_pools(placement)
        by_slot_bytes = {pool.sizes.slot_bytes: pool for pool in self.all}
        self.by_layer = [by_slot_bytes[stack.slot_bytes] for stack in stacks]
        self._layer_locations = [
            locations.rows(layer * self.n_expert, self.n_expert) for layer in range(len(stacks))
        ]

        matrix_offsets = []
        for stack in stacks:
            for expert in range(self.n_expert):
                matrix_offsets.append([matrix.address for matrix in stack.matrices(expert)])
        self._host_locations = np.zeros((locations.shape[0], LOCATION_WORDS), np.int32)
        self._host_locations[:, OFFSETS:] = matrix_offsets

    def unit(self, expert: int) -> Unit:
        layer, index = divmod(expert, self.n_expert)
        return self.stacks[layer].unit(index)

    def expert_table(self, layer: int) -> ExpertTable:
        pool = self.by_layer[layer]
        return ExpertTable(self._layer_locations[layer], pool.device, pool.mapped_host)

    def upload_locations(self) -> None:
        """Writes the host's slot maps to the device's table. Blocks."""
        # An expert belongs to one pool. All others map it to NONE, which is below any slot.
        vram_slots = np.max([pool.vram.expert_to_slot for pool in self.all], axis=0)
        ram_slots = np.max([pool.ram.expert_to_slot for pool in self.all], axis=0)
        self._host_locations[:, SLOT] = vram_slots
        self._host_locations[:, HOST_SLOT] = ram_slots
        self._backend.from_host(self._host_locations, self.locations)

    def load(
        self,
        counts: Array,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Fills every slot, and blocks until that is done.

        VRAM gets the experts with the highest counts[layer, expert]. RAM gets the next highest, or
        all of them if it has the slots.
        """
        reader.register(self.device)
        fill = self._assign_slots(_rank_experts(counts))

        device_ranges = chain.from_iterable(
            unit.device_ranges(slot) for unit, slot in fill.disk_to_vram
        )
        host_ranges = chain.from_iterable(unit.host_ranges(slot) for unit, slot in fill.disk_to_ram)
        for nbytes in reader.read_all(sorted(device_ranges, key=_path_and_offset)):
            advance(nbytes)
        for nbytes in host_reader.read_all(sorted(host_ranges, key=_path_and_offset)):
            advance(nbytes)

        if self._host.nbytes:
            self._pin_host_slots(reporter)

        for host_slot, device_slot in fill.ram_to_vram:
            self._backend.compute.upload(host_slot, device_slot)
        self.upload_locations()

    def _make_pools(self, placement: ExpertPlacement) -> list[SlotPool]:
        """Lays the pools end to end, in VRAM and in RAM alike."""
        total_experts = self.locations.shape[0]
        pools = []
        device_offset = 0
        host_offset = 0
        for sizes in placement.pools:
            device_bytes = sizes.vram_slots * sizes.slot_bytes
            host_bytes = sizes.ram_slots * sizes.slot_bytes
            device = self.device.rows(device_offset, device_bytes)
            host = self._host[host_offset : host_offset + host_bytes]
            pools.append(SlotPool(sizes, total_experts, device, host))
            device_offset += device_bytes
            host_offset += host_bytes
        return pools

    def _assign_slots(self, ranked_experts: list[int]) -> _InitialFill:
        fill = _InitialFill()
        for pool in self.all:
            sizes = pool.sizes
            experts = [
                expert
                for expert in ranked_experts
                if self.by_layer[expert // self.n_expert] is pool
            ]
            # The hottest experts end both tiers, because it is the last slots that may be locked.
            vram_experts = list(reversed(experts[: sizes.vram_slots]))
            ram_experts = experts[sizes.vram_slots :][: sizes.ram_slots]
            if sizes.ram_slots == sizes.num_experts:
                ram_experts += vram_experts

            for slot, expert in enumerate(ram_experts):
                pool.ram.put(slot, expert)
                fill.disk_to_ram.append((self.unit(expert), pool.host[slot]))
            for slot, expert in enumerate(vram_experts):
                pool.vram.put(slot, expert)
                if expert in pool.ram:
                    host_slot = pool.host[pool.ram.expert_to_slot[expert]]
                    fill.ram_to_vram.append((host_slot, pool.device_slot(slot)))
                else:
                    fill.disk_to_vram.append((self.unit(expert), pool.device_slot(slot)))
        return fill

    def _pin_host_slots(self, reporter: Reporter) -> None:
        """Pins the slots in RAM, and lets kernels read them if that is possible and fast.

        Kernels can read only a pool's first pinned piece. If few experts lie beyond that, they are
        locked in VRAM, so that no miss needs them.
        """
        with pinning(self._backend) as pinner:
            mappable_slots = pinner.pin_evenly([pool.host for pool in self.all])
        mappable = dict(zip(self.all, mappable_slots, strict=True))

        if not all(_never_reads_disk(pool.sizes) for pool in self.all):
            pinner.report(reporter, "experts")
        elif all(_can_lock_the_rest(pool.sizes, mappable[pool]) for pool in self.all):
            pinner.report(reporter, "experts", "That part stays in VRAM, so the cache is smaller.")
            for pool in self.all:
                pool.vram.num_evictable -= pool.sizes.ram_slots - mappable[pool]
            self._map_host_slots(mappable, reporter)
        else:
            pinner.report(reporter, "experts")
            reporter.note(f"Kernels cannot read all experts in RAM, so {_HOST_FETCHES}.")

    def _map_host_slots(self, mappable: dict[SlotPool, int], reporter: Reporter) -> None:
        """Lets kernels read so many of each pool's slots in RAM, if that is fast.

        Measuring that overwrites a VRAM slot of the pool, so call it before RAM fills those.
        """
        for pool, num_slots in mappable.items():
            slots = pool.host[:num_slots]
            address: int | None = 0  # A pool that is all in VRAM has nothing to read.
            if num_slots:
                address = self._backend.device_address_of(slots.reshape(-1), pool.device_slot(0))
            if address is None:
                reporter.note(f"Kernels read RAM slowly on this machine, so {_HOST_FETCHES}.")
                return
            pool.mapped_host = Tensor(address, slots.shape)
        self.is_host_mapped = True


def _rank_experts(counts: Array) -> list[int]:
    """Returns all expert ids, from the highest count down. Ties go to each layer in turn."""
    ids = np.arange(counts.size).reshape(counts.shape)
    interleaved = ids.T.ravel()
    order = np.argsort(-counts.ravel()[interleaved], kind="stable")
    ranked: list[int] = interleaved[order].tolist()
    return ranked


def _never_reads_disk(sizes: PoolSizes) -> bool:
    return sizes.vram_slots == sizes.num_experts or sizes.ram_slots == sizes.num_experts


def _can_lock_the_rest(sizes: PoolSizes, mappable_slots: int) -> bool:
    """Tells whether VRAM can hold the experts of the other RAM slots, and still be a cache."""
    num_locked = sizes.ram_slots - mappable_slots
    min_evictable = max(MIN_VRAM_SLOTS, _MIN_EVICTABLE_SHARE * sizes.vram_slots)
    return num_locked == 0 or sizes.vram_slots - num_locked >= min_evictable
