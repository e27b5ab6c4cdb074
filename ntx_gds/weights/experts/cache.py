"""The expert cache keeps a MoE's routed experts in the VRAM pool, and fills slots on demand."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.ops.moe import ExpertTable, ExpertWeights, MoeOps, Routing
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.cores.workers import CoreWorkers
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache, ExpertCacheBuffers
from ntx_gds.weights.experts.eviction import LfuCounts, expected_distinct_experts
from ntx_gds.weights.experts.host_fetch import HostFetcher, Prefetch, ReadyExperts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.experts.ram_tier import RamTier
from ntx_gds.weights.experts.shrink import shrink_pool
from ntx_gds.weights.traffic import Traffic


class ExpertAccess(Enum):
    """Names the ways in which a pass gets its experts. Each queues other ops than the rest."""

    # All experts are in VRAM, so there is nothing to do.
    RESIDENT = auto()
    # Kernels evict, and copy misses from pinned RAM (`DeviceManagedCache`).
    DEVICE_FETCH = auto()
    # The host reads each router's result, and fetches misses from RAM or disk (`HostFetcher`).
    HOST_FETCH = auto()


class ExpertCache:
    """Makes the experts that a router has selected available to kernels.

    Its slots lie in `vram`, which is the whole VRAM pool, and it uses those above the floor.
    `max_rows` is the size of the largest pass.

    Attributes:
        all_fit: Every expert has a slot at this floor, so a pass can have RESIDENT access.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        stacks: Sequence[ExpertStack],
        top_k: int,
        placement: ExpertPlacement,
        vram: Tensor,
        buffers: ExpertCacheBuffers,
        traffic: Traffic,
        *,
        max_rows: int,
        workers: CoreWorkers | None = None,
    ) -> None:
        assert isinstance(ops, MoeOps)
        self._backend = backend
        self._ops = ops
        self._top_k = top_k
        self._placement = placement
        self._traffic = traffic
        self._layer_of = {stack: layer for layer, stack in enumerate(stacks)}
        self._pools = ExpertPools(backend, stacks, placement, vram, buffers.locations)
        self._lfu = LfuCounts(np.zeros(len(stacks) * self._pools.n_expert))
        self._device_cache = DeviceManagedCache(
            backend, self._pools, self._lfu, buffers, traffic, workers
        )
        self._host_topk_ids = backend.alloc_pinned(4 * max_rows * top_k)  # They are int32.
        self._access = ExpertAccess.RESIDENT  # of the current pass
        self._uses_cores = False  # in the current pass
        self._started_fetch: Iterator[ReadyExperts] | None = None
        self._floor_has_moved = False  # since the last pass
        self.all_fit = False
        traffic.sync_counters = self._device_cache.update_traffic

    def load(
        self,
        floor: int,
        counts: Array | None,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Fills the slots above the floor, with the highest counts[layer, expert] first. Blocks.

        `reader` must stay open, as later misses are read through it.
        """
        self._reader = reader
        self._reporter = reporter
        self._ram_tier = RamTier(self._backend, self._pools, reporter)
        self._fetcher = HostFetcher(
            self._backend, self._ops, self._pools, self._lfu, reader, self._top_k, self._traffic
        )
        if counts is not None:
            self._lfu.scores = LfuCounts(counts.ravel()).scores
        for pool in self._pools.all:
            pool.vram.resize(pool.layout.vram_slots(floor))
        self.all_fit = self._placement.all_fit(floor)

        ranking = self._pools.rank(self._lfu.scores)
        if not self.all_fit:
            self._ram_tier.read_from_disk(ranking, host_reader, advance)
        hottest = {pool: ranked[: pool.vram.num_slots] for pool, ranked in ranking.items()}
        for source, nbytes in self._pools.fill_vram(hottest, self._lfu.scores, reader):
            if source == "disk":
                advance(nbytes)
        self._pools.upload_locations()

    def set_floor(self, floor: int) -> None:
        """Keeps to the slots above the floor from now on. Call it between passes.

        Work that is queued on the compute stream after this may overwrite all below the floor.
        If the number of slots changes, this blocks until the device and any file reads are done.
        """
        num_slots = {pool: pool.layout.vram_slots(floor) for pool in self._pools.all}
        if all(count == pool.vram.num_slots for pool, count in num_slots.items()):
            return
        self._device_cache.return_to_host()
        self._lfu.add_deferred()
        self._fetcher.finish_prefetches()
        if not self._ram_tier.is_set_up:  # This is the first eviction.
            with (
                self._backend.setting_up(),
                self._reporter.progress("Copying experts to RAM", None),
            ):
                self._ram_tier.copy_from_vram(self._pools.rank(self._lfu.scores))

        self._ram_tier.update_locks(num_slots)
        for pool, count in num_slots.items():
            if count < pool.vram.num_slots:
                shrink_pool(pool, count, self._lfu.scores, self._backend.compute)
            else:
                pool.vram.resize(count)
        self.all_fit = self._placement.all_fit(floor)
        self._pools.locations_are_stale = True
        self._floor_has_moved = True

    def counts(self) -> Array:
        """Returns the decayed use counts, as [layer, expert]. Blocks."""
        self._device_cache.return_to_host()
        self._lfu.add_deferred()
        return self._lfu.counts().reshape(-1, self._pools.n_expert)

    @property
    def reads_disk(self) -> bool:
        """Tells whether VRAM and RAM together lack slots for some experts at this floor."""
        return any(
            pool.vram.num_slots + pool.ram.num_slots < len(pool.experts) for pool in self._pools.all
        )

    def device_can_fetch(self, num_rows: int) -> bool:
        """Tells whether a pass of so many rows can have DEVICE_FETCH access at this floor."""
        if not self._ram_tier.kernels_can_fetch:
            return False
        # The device needs all of a layer's selected experts in VRAM at once.
        max_selected = min(num_rows * self._top_k, self._pools.n_expert)
        return all(
            pool.vram.num_evictable >= max_selected or pool.vram.num_slots == len(pool.experts)
            for pool in self._pools.all
        )

    def start_pass(
        self, access: ExpertAccess, rows: int, layers: int, *, uses_cores: bool = False
    ) -> None:
        """Prepares for a pass of so many rows and MoE layers.

        Unless the host fetches, `use` then only queues ops. Those depend on nothing but this
        call's arguments, so a CUDA graph can replay them at any floor.
        """
        self._access = access
        self._uses_cores = uses_cores
        self._lfu.add_deferred()
        if self._floor_has_moved:
            self._reload_required_experts()
            self._floor_has_moved = False
        if access is ExpertAccess.DEVICE_FETCH:
            self._fetcher.finish_prefetches()
            self._device_cache.start_pass()
            return

        self._device_cache.return_to_host()
        if self._pools.locations_are_stale:
            self._pools.upload_locations()
        if access is ExpertAccess.RESIDENT:  # Nothing reads the routing back, so this estimates.
            hits_per_layer = expected_distinct_experts(self._pools.n_expert, self._top_k, rows)
            self._traffic.expert_uses["vram"] += layers * hits_per_layer

    def expert_table(self, stack: ExpertStack) -> ExpertTable:
        layer = self._layer_of[stack]
        if self._access is ExpertAccess.DEVICE_FETCH:
            return self._device_cache.expert_table(layer, with_cores=self._uses_cores)
        return self._pools.expert_table(layer)

    def plan_prefetch(
        self, stack: ExpertStack, topk_ids: Tensor, *, min_rows: int, from_ram: bool
    ) -> Prefetch:
        """Reads a predicted routing back, and names the experts that `min_rows` select. Blocks."""
        rows_per_expert = np.bincount(self._download(topk_ids).ravel())
        likely = np.flatnonzero(rows_per_expert >= min_rows)
        return Prefetch(self._layer_of[stack], likely, from_ram)

    def start_fetch(self, stack: ExpertStack, topk_ids: Tensor, prefetch: Prefetch | None) -> None:
        """Reads a routing back, and starts to load its misses. Blocks.

        With HOST_FETCH access, each `use` must follow a call of this.
        """
        layer = self._layer_of[stack]
        self._started_fetch = self._fetcher.fetch(layer, self._download(topk_ids), prefetch)

    def use(
        self, stack: ExpertStack, weights: ExpertWeights, routing: Routing
    ) -> Iterator[ReadyExperts]:
        """Yields the selected experts in groups. Queue each group's ops before taking the next.

        It may block on a disk read, and raises if that read failed.
        """
        if self._access is ExpertAccess.HOST_FETCH:
            assert self._started_fetch
            yield from self._started_fetch
            self._started_fetch = None
            return
        if self._access is ExpertAccess.DEVICE_FETCH:
            layer = self._layer_of[stack]
            self._ops.cache_admit(routing, layer, weights, self._device_cache.cache_state(layer))
        yield ReadyExperts(
            ranks=list(range(self._top_k)),
            expert_ids=range(stack.n_expert),
            num_selections=routing.topk_ids.shape[0] * self._top_k,
        )

    def _reload_required_experts(self) -> None:
        """Brings back the experts that may not miss: all if they fit, or else the locked ones."""
        missing = {
            pool: pool.vram.missing(pool.experts if self.all_fit else pool.vram.locked)
            for pool in self._pools.all
        }
        if any(len(experts) for experts in missing.values()):
            for source, nbytes in self._pools.fill_vram(missing, self._lfu.scores, self._reader):
                self._traffic.streamed_bytes[source] += nbytes

    def _download(self, topk_ids: Tensor) -> Array:
        """Blocks until the compute stream is idle. The result lasts until the next call."""
        self._backend.compute.download(topk_ids, self._host_topk_ids)
        self._backend.compute.sync()
        return self._host_topk_ids[: topk_ids.nbytes].view(np.int32).reshape(topk_ids.shape)
