"""The expert cache keeps a MoE's routed experts in VRAM slots, and fills those on demand."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.ops.moe import ExpertTable, ExpertWeights, MoeOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache, ExpertCacheBuffers
from ntx_gds.weights.experts.eviction import LfuCounts, expected_distinct_experts
from ntx_gds.weights.experts.host_fetch import HostFetcher, Prefetch, ReadyExperts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.traffic import Traffic

# In a larger pass, the device would evict what decoding needs. Such a pass also gains from the
# host's way of loading some experts while others compute.
_MAX_DEVICE_MANAGED_ROWS = 16


class ExpertCache:
    """Makes the experts that a router has selected available to kernels.

    `start_pass` chooses one of three ways for the whole pass:

    - All experts are resident, so there is nothing to do.
    - The device manages the cache, and copies misses from pinned RAM (`DeviceManagedCache`).
    - The host reads each router's result, and fetches misses from RAM or disk (`HostFetcher`).

    `max_rows` is the size of the largest pass.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        stacks: Sequence[ExpertStack],
        top_k: int,
        placement: ExpertPlacement,
        buffers: ExpertCacheBuffers,
        traffic: Traffic,
        *,
        max_rows: int,
    ) -> None:
        assert isinstance(ops, MoeOps)
        self._backend = backend
        self._ops = ops
        self._top_k = top_k
        self._traffic = traffic
        self._layer_of = {stack: layer for layer, stack in enumerate(stacks)}
        self._pools = ExpertPools(backend, stacks, placement, buffers.locations)
        self._lfu = LfuCounts(np.zeros(len(stacks) * self._pools.n_expert))
        self._device_cache = DeviceManagedCache(backend, self._pools, self._lfu, buffers, traffic)
        self._host_topk_ids = backend.alloc_pinned(4 * max_rows * top_k)  # They are int32.
        self.device_memory = self._pools.device
        self.is_resident = placement.share("vram") == 1
        traffic.sync_counters = self._device_cache.update_traffic

    def load(
        self,
        counts: Array | None,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Fills the cache with the experts that have the highest counts[layer, expert]. Blocks.

        `reader` must stay open, as later misses are read through it.
        """
        if counts is not None:
            self._lfu.scores = LfuCounts(counts.ravel()).scores
        self._pools.load(self.counts(), reader, host_reader, advance, reporter)
        if not self.is_resident:
            self._fetcher = HostFetcher(
                self._backend, self._ops, self._pools, self._lfu, reader, self._top_k, self._traffic
            )

    def counts(self) -> Array:
        """Returns the decayed use counts, as [layer, expert]. Blocks."""
        self._device_cache.return_to_host()
        return self._lfu.counts().reshape(-1, self._pools.n_expert)

    def start_pass(self, rows: int, layers: int) -> bool:
        """Prepares for a pass of so many rows and MoE layers.

        Returns whether the pass can do without the host. If so, `use` only queues ops, and those
        depend on nothing but the number of rows, so a CUDA graph can replay them.
        """
        if self.is_resident:  # Nothing reads the routing back, so the hits are an estimate.
            hits_per_layer = expected_distinct_experts(self._pools.n_expert, self._top_k, rows)
            self._traffic.expert_uses["vram"] += layers * hits_per_layer
            return True
        if self._device_can_manage(rows):
            self._fetcher.finish_prefetches()
            self._device_cache.start_pass()
            return True
        self._device_cache.return_to_host()
        return False

    def expert_table(self, stack: ExpertStack) -> ExpertTable:
        return self._pools.expert_table(self._layer_of[stack])

    def plan_prefetch(self, stack: ExpertStack, topk_ids: Tensor, *, from_ram: bool) -> Prefetch:
        """Reads a predicted routing back, for `use` to prefetch. Blocks."""
        rows_per_expert = np.bincount(self._download(topk_ids).ravel())
        return Prefetch(self._layer_of[stack], np.flatnonzero(rows_per_expert), from_ram)

    def use(
        self,
        stack: ExpertStack,
        weights: ExpertWeights,
        topk_ids: Tensor,
        overlap: Callable[[], None],
        prefetch: Prefetch | None,
    ) -> Iterator[ReadyExperts]:
        """Yields the selected experts in groups. Queue each group's ops before taking the next.

        It calls `overlap` once, before the first group, to queue work that needs no routed expert.
        If the host fetches, this blocks as `HostFetcher.fetch` does.
        """
        layer = self._layer_of[stack]
        is_device_managed = self._device_cache.passes > 0
        if not (self.is_resident or is_device_managed):
            yield from self._fetcher.fetch(layer, self._download(topk_ids), overlap, prefetch)
            return
        overlap()
        if is_device_managed:
            self._ops.cache_admit(topk_ids, layer, weights, self._device_cache.cache_state(layer))
        yield ReadyExperts(
            ranks=list(range(self._top_k)),
            expert_ids=range(stack.n_expert),
            num_selections=topk_ids.shape[0] * self._top_k,
        )

    def _device_can_manage(self, num_rows: int) -> bool:
        if not self._pools.is_host_mapped or num_rows > _MAX_DEVICE_MANAGED_ROWS:
            return False
        # The device needs all of a layer's selected experts in VRAM at once.
        max_selected = min(num_rows * self._top_k, self._pools.n_expert)
        return all(pool.vram.num_evictable >= max_selected for pool in self._pools.all)

    def _download(self, topk_ids: Tensor) -> Array:
        """Blocks until the compute stream is idle. The result lasts until the next call."""
        self._backend.compute.download(topk_ids, self._host_topk_ids)
        self._backend.compute.sync()
        return self._host_topk_ids[: topk_ids.nbytes].view(np.int32).reshape(topk_ids.shape)
