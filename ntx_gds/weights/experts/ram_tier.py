"""Pins the experts' slots in RAM, and lets kernels read them if they can.

A model whose experts all start in VRAM takes no RAM for them until the floor first evicts one.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.pinning import Pinner, pinning
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import available_ram, touch
from ntx_gds.report import Reporter
from ntx_gds.sizes import GIB, MIB, format_size
from ntx_gds.weights.experts.eviction import NO_EXPERTS
from ntx_gds.weights.experts.placement import MIN_VRAM_SLOTS
from ntx_gds.weights.experts.pools import ExpertPools, SlotPool

# Each pool's experts, from the hottest down.
Ranking = Mapping[SlotPool, Array]

_HOST_FETCHES = "the host fetches experts, layer by layer"
_MIN_EVICTABLE_SHARE = 0.25  # of a pool's slots in VRAM
_MIN_FREE_RAM_BYTES = GIB  # Slots that are filled after the start leave at least this much.
# The host limits how fast smaller experts load, and it takes longer to queue a kernel than a copy.
_MIN_KERNEL_UPLOAD_BYTES = 8 * MIB


class RamTier:
    """Sets up the slots in RAM, once: by `set_up` and `check_access`, or by `copy_from_vram`.

    Kernels can read only a pool's first pinned piece. If few experts lie beyond that, they are
    locked in VRAM, so that no miss needs them. So the hottest experts get the last slots.

    Attributes:
        is_set_up: The slots are pinned, as far as the driver allows.
        kernels_can_fetch: At this floor, kernels can read every expert in RAM that is not locked.
    """

    def __init__(self, backend: Backend, pools: ExpertPools, reporter: Reporter) -> None:
        self._backend = backend
        self._pools = pools
        self._reporter = reporter
        self.is_set_up = False
        self.kernels_can_fetch = False
        self._pinner: Pinner | None = None
        self._mappable_slots: list[int] = []  # in each pool's first pinned piece
        self._is_mapped = False  # Kernels read each pool's first piece quickly enough.
        # Each pool's experts that kernels cannot read. It is empty unless those are to be locked.
        self._unmapped: dict[SlotPool, Array] = {}
        self._has_noted_unlocking = False

    @property
    def can_fill_later(self) -> bool:
        """Tells whether passes may run before the slots are full, which locks would not allow."""
        return not self._needs_locks

    @property
    def _needs_locks(self) -> bool:
        return self._is_mapped and not self.kernels_can_fetch and self._pools.ram_serves_every_miss

    @contextmanager
    def preparing(self) -> Iterator[Callable[[], None]]:
        """Does the slow part of `set_up` on a thread, while the block loads other weights.

        The thread faults the slots in at once. It pins them after a call of the yielded function,
        which must wait until all that may not stay pageable has been pinned.
        """
        with ThreadPoolExecutor(1, "pin") as thread:
            steps = [thread.submit(self._touch)]

            @cache
            def start_pinning() -> None:
                steps.append(thread.submit(self._pin))

            yield start_pinning
            for step in steps:
                step.result()

    def set_up(self) -> None:
        """Pins the slots, and maps them for kernels. It may overwrite each slot 0 in VRAM."""
        self.is_set_up = True
        pools = self._pools.all
        self._pin()
        if self._pinner is None:
            return
        mappable_slots = self._mappable_slots
        is_wholly_mappable = mappable_slots == [pool.ram.num_slots for pool in pools]
        # Reads may land in any slot, so a model with experts on disk needs them all.
        if is_wholly_mappable or self._pools.ram_serves_every_miss:
            self._is_mapped = self._map(dict(zip(pools, mappable_slots, strict=True)))
        self.kernels_can_fetch = self._is_mapped and is_wholly_mappable

    def check_access(self) -> None:
        """Locks the experts that kernels cannot read, and says what the driver's limit costs."""
        pools = self._pools.all
        if self._needs_locks:
            for pool in pools:
                assert pool.mapped_host
                mapped = pool.ram.slot_to_expert[: pool.mapped_host.shape[0]]
                self._unmapped[pool] = np.setdiff1d(pool.experts, mapped, assume_unique=True)
            self.update_locks({pool: pool.vram.num_slots for pool in pools})
        if self._pinner is None:
            return
        if self.kernels_can_fetch:
            effect = "That part stays in VRAM while it fits, so the cache is smaller."
        else:
            effect = f"That part crosses PCIe more slowly, and {_HOST_FETCHES}."
        self._pinner.report(self._reporter, "experts", effect)

    def copy_from_vram(self, ranking: Ranking) -> None:
        """Downloads all experts if RAM has slots for all. They must all be in VRAM. Blocks.

        With fewer slots, RAM stays empty, and takes experts as they are evicted.
        """
        self._shrink_to_free_ram()
        self._touch()
        complete = [pool for pool in self._pools.all if pool.ram_holds_all]
        for pool in complete:
            pool.ram.replace_all(ranking[pool][::-1])

        # Pinning comes first, as it speeds the downloads up. It also overwrites each slot 0.
        stream = self._backend.compute
        saved_slots = [self._backend.to_host(pool.device_slots[0]) for pool in self._pools.all]
        self.set_up()
        for pool, saved in zip(self._pools.all, saved_slots, strict=True):
            self._backend.from_host(saved, pool.device_slots[0])
        for pool in complete:
            for slot, expert in enumerate(pool.vram.slot_to_expert.tolist()):
                stream.download(pool.device_slots[slot], pool.host_copy(expert))
        stream.sync()
        self.check_access()

    def update_locks(self, num_slots: Mapping[SlotPool, int]) -> None:
        """Locks the experts that kernels cannot read, if so many slots in VRAM leave a cache."""
        if not self._unmapped:
            return
        self.kernels_can_fetch = all(
            _can_lock(pool, len(unmapped), num_slots[pool])
            for pool, unmapped in self._unmapped.items()
        )
        for pool, unmapped in self._unmapped.items():
            pool.vram.locked = unmapped if self.kernels_can_fetch else NO_EXPERTS
        if not (self.kernels_can_fetch or self._has_noted_unlocking):
            self._has_noted_unlocking = True
            self._reporter.note(
                f"Kernels cannot read all experts in RAM, so {_HOST_FETCHES} "
                "whenever VRAM has no room for the others."
            )

    def _shrink_to_free_ram(self) -> None:
        """Gives up the slots that other programs have left no RAM for since the start."""
        planned_bytes = sum(pool.host.nbytes for pool in self._pools.all)
        usable_bytes = max(available_ram() - _MIN_FREE_RAM_BYTES, 0)
        if planned_bytes <= usable_bytes:
            return
        for pool in self._pools.all:
            num_slots = pool.ram.num_slots * usable_bytes // planned_bytes
            pool.ram.resize(num_slots)
            pool.host = pool.host[:num_slots]
        self._reporter.warn(
            f"Only {format_size(usable_bytes)} of the {format_size(planned_bytes)} of RAM that was "
            "planned for experts is still free. The others are read from disk, which is slower."
        )

    def _touch(self) -> None:
        """Faults the slots in for pinning. Without that, a slot takes RAM when it is filled."""
        if not self._backend.locks_pages:
            return
        for pool in self._pools.all:
            touch(pool.host.reshape(-1))

    def _pin(self) -> None:
        tables = [pool.host for pool in self._pools.all]
        if self._pinner is None and any(table.nbytes for table in tables):
            with pinning(self._backend) as self._pinner:
                self._mappable_slots = self._pinner.pin_evenly(tables)

    def _map(self, mappable: Mapping[SlotPool, int]) -> bool:
        """Lets kernels read so many of each pool's slots. Returns whether that is fast."""
        for pool, num_slots in mappable.items():
            slots = pool.host[:num_slots]
            address: int | None = 0  # There may be nothing to read.
            if num_slots:
                address = self._backend.device_address_of(slots.reshape(-1), pool.device_slots[0])
            if address is None:
                self._reporter.note(f"Kernels read RAM slowly on this machine, so {_HOST_FETCHES}.")
                return False
            pool.mapped_host = Tensor(address, slots.shape)

        large = [
            pool
            for pool, num_slots in mappable.items()
            if num_slots and pool.layout.slot_bytes >= _MIN_KERNEL_UPLOAD_BYTES
        ]
        if large:  # One trial stands for them all.
            tried = max(large, key=mappable.__getitem__)
            memory = tried.host[: mappable[tried]].reshape(-1)
            faster_upload = self._backend.faster_upload(memory, tried.device_slots[0])
            for pool in large:
                pool.faster_upload = faster_upload
        return True


def _can_lock(pool: SlotPool, num_locked: int, num_slots: int) -> bool:
    """Tells whether so many slots can hold the locked experts, and still be a cache."""
    if num_locked == 0 or num_slots == pool.layout.num_experts:
        return True
    return num_slots - num_locked >= max(MIN_VRAM_SLOTS, _MIN_EVICTABLE_SHARE * num_slots)
