"""Lets the host manage the expert cache for a prompt, and fetch its misses from RAM or disk.

An expert comes from disk straight to VRAM, and moves to RAM when it is evicted. So RAM holds what
VRAM lacks. Only the copy stream touches the slots in RAM, so they need no fences.

Unless a comment says otherwise, an expert's id counts across all layers.
"""

import time
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Event
from ntx_gds.backend.ops.moe import MoeOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Read, Reader
from ntx_gds.sizes import MIB, ceil_div
from ntx_gds.weights.experts.demotion import DemotionTargets
from ntx_gds.weights.experts.eviction import NONE, LfuCounts
from ntx_gds.weights.experts.pools import ExpertPools, SlotPool
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.traffic import Traffic

# The window is the number of misses that may be loading at once.
_MAX_WINDOW = 64
_WINDOWS_PER_POOL = 16
# A short pass computes too little to hold up the link from RAM, so a window of this size keeps it
# busy. Each further slot would cost a cached expert.
_SHORT_PASS_ROWS = 256
_SHORT_PASS_WINDOW_BYTES = 128 * MIB
# Each group costs the host a few launches for every chunk. With small experts, a smaller window
# makes groups that cross the link sooner than the host can queue them.
_MIN_WINDOW_BYTES = 256 * MIB
# A smaller pool loads nothing ahead of its window, because misses must always find slots.
_MIN_WINDOWS_TO_LOOK_AHEAD = 5
_WINDOWS_OF_DUPLICATES = 2

_COPIES_PER_EVENT = 8
_NUM_EVENTS = 32

# An expert that is predicted for so many rows is all but sure to be selected. A read that is wasted
# would cost more than a copy, so it takes more rows.
_ROWS_TO_PREFETCH_FROM_RAM = 2
_ROWS_TO_PREFETCH_FROM_DISK = 8


class ReadyExperts(NamedTuple):
    """Names a group of experts that stay in VRAM until the next group is asked for."""

    expert_ids: range  # These are numbered within their layer.
    num_selections: int  # in the group, over all rows


class Prefetch(NamedTuple):
    """Predicts which experts a later layer will select. A wrong one only costs a load."""

    layer: int
    rows_per_expert: Array  # by the expert's number within the layer
    is_certain: bool  # The tokens alone select these experts.


class _Load(NamedTuple):
    """Tracks an expert that has a slot in VRAM, but may still be on its way there."""

    source: Tier
    reads: list[Read]
    copied: Event  # It is recorded after the copy stream's work for this expert.


class HostFetcher:
    """Brings the experts that a layer has selected into VRAM, while others compute."""

    def __init__(
        self,
        backend: Backend,
        ops: MoeOps,
        pools: ExpertPools,
        lfu: LfuCounts,
        reader: Reader[Tensor],
        top_k: int,
        traffic: Traffic,
        *,
        max_rows: int,
    ) -> None:
        self._backend = backend
        self._ops = ops
        self._pools = pools
        self._lfu = lfu
        self._reader = reader
        self._top_k = top_k
        self._traffic = traffic
        self._host_topk_ids = backend.alloc_pinned(4 * max_rows * top_k)  # They are int32.
        # An event that is reused too early only makes someone wait longer.
        self._copy_events = cycle([backend.event() for _ in range(_NUM_EVENTS)])
        self._release_events = cycle([backend.event() for _ in range(_NUM_EVENTS)])
        # An expert's event is recorded after the last kernel that reads it.
        self._released: dict[int, Event] = {}
        self._loading: dict[int, _Load] = {}
        # The device's table does not have these experts' slots yet.
        self._unpublished_slots: dict[int, int] = {}
        self._is_short_pass = False
        self._num_disk_loads = 0
        self._disk_clock_s = 0.0

    def download(self, topk_ids: Tensor) -> Array:
        """Returns the ids once the compute stream is idle. They last until the next call."""
        self._backend.compute.download(topk_ids, self._host_topk_ids)
        self._backend.compute.sync()
        return self._host_topk_ids[: topk_ids.nbytes].view(np.int32).reshape(topk_ids.shape)

    def fetch(
        self, layer: int, topk_ids: Array, prefetch: Prefetch | None
    ) -> Iterator[ReadyExperts]:
        """Starts to load the first misses in topk_ids[row, rank]. The compute stream must be idle.

        The result yields the experts in groups, as they reach VRAM. They come in order of id, which
        is that of the file, and each is read at most once. It blocks on disk reads, and raises if
        one fails.
        """
        if layer == 0:
            self._lfu.decay()
        pool = self._pools.by_layer[layer]
        first_id = layer * self._pools.n_expert
        self._is_short_pass = len(topk_ids) < _SHORT_PASS_ROWS
        rows_per_expert = np.bincount(topk_ids.ravel())
        selected = rows_per_expert.nonzero()[0]
        experts = first_id + selected
        self._lfu.add(experts, rows_per_expert[selected], len(topk_ids))

        self._released.clear()
        self.finish_prefetches(except_layer=layer)
        pending: list[int] = experts.tolist()
        self._start_misses(pool, pending)
        return self._groups(layer, topk_ids, pending, prefetch)

    def finish_prefetches(self, except_layer: int | None = None) -> None:
        """Orders later ops after all loads in flight, but for those of one layer."""
        n_expert = self._pools.n_expert
        experts = [expert for expert in self._loading if expert // n_expert != except_layer]
        self._await_loads(experts)

    def _groups(
        self, layer: int, topk_ids: Array, pending: list[int], prefetch: Prefetch | None
    ) -> Iterator[ReadyExperts]:
        """Yields the `pending` experts in their order, and keeps later ones loading meanwhile."""
        pool = self._pools.by_layer[layer]
        first_id = layer * self._pools.n_expert
        rows_per_expert = np.bincount(topk_ids.ravel())
        while pending:
            # A prefetch waits until every real miss has started, so that it delays none.
            if prefetch and all(expert in pool.vram for expert in pending):
                self._start_prefetch(prefetch, pending)
                prefetch = None

            group_size = self._next_group_size(pool, pending)
            group = pending[:group_size]
            pending = pending[group_size:]
            self._count_uses(group)
            self._await_loads([expert for expert in group if expert in self._loading])
            ids = range(group[0] - first_id, group[-1] - first_id + 1)
            yield ReadyExperts(ids, int(rows_per_expert[ids.start : ids.stop].sum()))

            if pending:
                released = next(self._release_events)
                self._backend.compute.record(released)
                self._released |= dict.fromkeys(group, released)
                self._start_misses(pool, pending)

    def _window(self, pool: SlotPool) -> int:
        """Returns how many misses may load at once.

        It is small, so that a prompt passes through the coldest slots and leaves the rest alone.
        """
        num_slots = pool.vram.num_evictable
        slot_bytes = pool.layout.slot_bytes
        wanted = min(_MIN_WINDOW_BYTES // slot_bytes, num_slots // _MIN_WINDOWS_TO_LOOK_AHEAD)
        window = min(max(num_slots // _WINDOWS_PER_POOL, wanted), _MAX_WINDOW)
        if self._is_short_pass and pool.ram_holds_all:
            window = min(window, ceil_div(_SHORT_PASS_WINDOW_BYTES, slot_bytes))
        return max(window, self._top_k)

    def _can_look_ahead(self, pool: SlotPool) -> bool:
        return pool.vram.num_evictable >= _MIN_WINDOWS_TO_LOOK_AHEAD * self._window(pool)

    def _next_group_size(self, pool: SlotPool, pending: list[int]) -> int:
        """Returns how many of the leading experts run next. All of them have slots."""
        max_loading = max(self._window(pool) // 2, 1)  # Half a window computes as half loads.
        num_loading = 0
        for size, expert in enumerate(pending):
            if expert in self._loading:
                num_loading += 1
            if num_loading > max_loading or expert not in pool.vram:
                return size
        return len(pending)

    def _count_uses(self, experts: list[int]) -> None:
        for expert in experts:
            source = self._loading[expert].source if expert in self._loading else "vram"
            self._traffic.expert_uses[source] += 1

    def _source(self, pool: SlotPool, expert: int) -> Tier:
        """Returns where a miss comes from. Once it is loading, it may lose its slot in RAM."""
        if expert in self._loading:
            return self._loading[expert].source
        return "ram" if expert in pool.ram else "disk"

    def _misses(self, pool: SlotPool, experts: list[int]) -> Iterator[int]:
        """Yields those of the experts that have not yet arrived in VRAM."""
        return (expert for expert in experts if expert in self._loading or expert not in pool.vram)

    def _start_misses(self, pool: SlotPool, pending: list[int]) -> None:
        """Keeps a window of the next misses loading, and makes sure that the first has a slot."""
        window_size = self._window(pool)
        window = list(islice(self._misses(pool, pending), window_size))
        # The drive's queue must not run dry among misses in RAM.
        if self._can_look_ahead(pool) and len(pool.ram.missing(np.array(pending))):
            misses = self._misses(pool, pending)
            on_disk = (expert for expert in misses if self._source(pool, expert) == "disk")
            window = sorted({*window, *islice(on_disk, window_size)})
        unstarted = [expert for expert in window if expert not in self._loading]
        self._start_loads(pool, unstarted, protected=pending)

        if pending[0] not in pool.vram:  # Every slot holds a later expert, so the last makes way.
            cached = np.setdiff1d(pool.vram.slot_to_expert, pool.vram.locked).tolist()
            victim = max(expert for expert in cached if expert not in self._loading)
            slot = int(pool.vram.expert_to_slot[victim])
            self._fill_slots(pool, {pending[0]: slot}, protected=np.array(pending))

    def _start_prefetch(self, prefetch: Prefetch, pending: list[int]) -> None:
        pool = self._pools.by_layer[prefetch.layer]
        if not self._can_look_ahead(pool):
            return
        first_id = prefetch.layer * self._pools.n_expert
        experts = first_id + np.arange(len(prefetch.rows_per_expert))
        in_ram = pool.ram.expert_to_slot[experts] != NONE
        min_rows = np.where(in_ram, _ROWS_TO_PREFETCH_FROM_RAM, _ROWS_TO_PREFETCH_FROM_DISK)
        predicted = experts[prefetch.rows_per_expert >= (1 if prefetch.is_certain else min_rows)]
        misses = pool.vram.missing(predicted)[: self._window(pool)]
        self._start_loads(pool, misses.tolist(), protected=pending + predicted.tolist())

    def _start_loads(self, pool: SlotPool, experts: list[int], protected: list[int]) -> None:
        """Starts to load as many of the experts as there are slots to evict."""
        if not experts:
            return
        busy = np.array(protected + list(self._loading))
        slots = pool.vram.choose_victims(self._lfu.scores, busy, len(experts))
        self._fill_slots(pool, dict(zip(experts, slots, strict=False)), protected=busy)

    def _fill_slots(self, pool: SlotPool, expert_to_slot: dict[int, int], protected: Array) -> None:
        disk_first = sorted(expert_to_slot, key=pool.ram.__contains__)  # Disk reads take longest.
        targets = self._demotion_targets(pool, protected)
        for start in range(0, len(disk_first), _COPIES_PER_EVENT):
            copied = next(self._copy_events)
            for expert in disk_first[start : start + _COPIES_PER_EVENT]:
                self._fill_slot(pool, expert_to_slot[expert], copied, expert, targets)
            self._backend.copy.record(copied)

    def _fill_slot(
        self, pool: SlotPool, slot: int, copied: Event, expert: int, targets: DemotionTargets | None
    ) -> None:
        """Evicts the slot's expert, if it has one, and starts to load `expert` there."""
        stream = self._backend.copy
        memory = pool.device_slots[slot]
        victim = int(pool.vram.slot_to_expert[slot])
        released = self._released.pop(victim, None)
        if released:
            stream.wait(released)
        host_slot = targets.replace(victim, expert) if targets else NONE
        if host_slot != NONE:
            stream.download(memory, pool.host[host_slot])
            pool.ram.put(host_slot, victim)

        source = self._source(pool, expert)
        nbytes = self._pools.unit_bytes[expert]
        reads: list[Read] = []
        pool.vram.put(slot, expert)
        self._unpublished_slots[expert] = pool.slot_starts.item(slot)
        self._loading[expert] = _Load(source, reads, copied)
        self._traffic.streamed_bytes[source] += nbytes

        if source == "ram":
            # The upload kernel slows compute, of which only a short pass has little.
            faster_upload = pool.faster_upload if self._is_short_pass else None
            upload = faster_upload or stream.upload
            upload(pool.host_copy(expert)[:nbytes], memory)
        else:
            stream.sync()  # Wait on the host, because a file read ignores stream order.
            self._count_disk_loads(1)
            for extent in self._pools.device_ranges(expert, memory):
                reads.append(self._reader.start(*extent))

    def _demotion_targets(self, pool: SlotPool, protected: Array) -> DemotionTargets | None:
        """Ranks the slots in RAM for a batch of evictions. Returns None if RAM has every expert."""
        if pool.ram_holds_all and not len(pool.ram.empty_slots):
            return None
        # The experts that pass through VRAM keep their copies, or each would need a download in
        # its turn. But where the two tiers just hold all experts, none may go to disk for that.
        min_duplicates = _WINDOWS_OF_DUPLICATES * self._window(pool)
        spare_slots = pool.vram.num_slots + pool.ram.num_slots - len(pool.experts)
        if spare_slots >= 0:
            min_duplicates = min(min_duplicates, max(spare_slots - 1, 0))  # The victim needs one.
        return DemotionTargets(pool.ram, pool.vram, self._lfu.scores, protected, min_duplicates)

    def _await_loads(self, experts: list[int]) -> None:
        """Orders later ops after the arrival of these experts. It blocks on their disk reads."""
        if not experts:
            return
        if self._unpublished_slots:
            self._ops.assign_slots(self._pools.locations, self._unpublished_slots)
            self._unpublished_slots = {}
        loads = [self._loading.pop(expert) for expert in experts]
        for copied in {load.copied for load in loads}:
            self._backend.compute.wait(copied)
        for load in loads:
            if load.reads:
                for read in load.reads:
                    read.wait()
                self._count_disk_loads(-1)

    def _count_disk_loads(self, change: int) -> None:
        """Updates the number of loads from disk, and adds up the time during which there is any."""
        now = time.perf_counter()
        if self._num_disk_loads:
            self._traffic.disk_wait_s += now - self._disk_clock_s
        self._num_disk_loads += change
        self._disk_clock_s = now
