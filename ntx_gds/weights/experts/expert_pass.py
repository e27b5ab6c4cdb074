"""Gives the blocks of one pass the experts that their routers select."""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from ntx_gds.backend.ops.moe import ExpertTable, ExpertWeights, MoeOps, Routing
from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache
from ntx_gds.weights.experts.disk_tier import DiskTier, Guess
from ntx_gds.weights.experts.host_fetch import HostFetcher, Prefetch, ReadyExperts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.pools import ExpertPools


class ExpertAccess(Enum):
    """Names the ways in which a pass gets its experts. Each queues other ops than the rest."""

    RESIDENT = auto()  # `ExpertPass`
    DEVICE_FETCH = auto()  # `DeviceFetchPass`
    HOST_FETCH = auto()  # `HostFetchPass`


class ExpertPass:
    """Serves a pass in which all experts are in VRAM. The subclasses deal with misses."""

    def __init__(self, pools: ExpertPools) -> None:
        self._pools = pools

    def expert_table(self, stack: ExpertStack) -> ExpertTable:
        return self._pools.expert_table(self._pools.layer_of[stack])

    def use(
        self, stack: ExpertStack, weights: ExpertWeights, routing: Routing
    ) -> Iterator[ReadyExperts]:
        """Yields the selected experts in groups. Queue each group's ops before taking the next.

        Any misses are under way when it returns, so other ops may be queued before the first group.
        """
        num_rows, top_k = routing.topk_ids.shape
        yield ReadyExperts(range(stack.n_expert), num_rows * top_k)


class DeviceFetchPass(ExpertPass):
    """Has kernels evict, fetch misses from RAM, and ask `disk_tier` for any others.

    It only queues ops. Those depend on nothing but the arguments here and those of `guess`, so a
    CUDA graph can replay them at any floor.
    """

    def __init__(
        self,
        pools: ExpertPools,
        ops: MoeOps,
        device_cache: DeviceManagedCache,
        disk_tier: DiskTier | None,
        *,
        uses_cores: bool,
    ) -> None:
        super().__init__(pools)
        self._ops = ops
        self._device_cache = device_cache
        self._disk_tier = disk_tier
        self._uses_cores = uses_cores
        self._guesses: dict[int, Guess] = {}  # by the layer that posts them

    def guess(self, stack: ExpertStack, topk_ids: Tensor) -> None:
        """Has the layer before this one prefetch these experts, if they are on disk."""
        layer = self._pools.layer_of[stack]
        self._guesses[layer - 1] = Guess(layer, topk_ids)

    def expert_table(self, stack: ExpertStack) -> ExpertTable:
        layer = self._pools.layer_of[stack]
        table = self._device_cache.expert_table(layer, with_cores=self._uses_cores)
        if self._disk_tier is None:
            return table
        return table._replace(disk=self._disk_tier.expert_disk(layer, self._guesses.get(layer)))

    def use(
        self, stack: ExpertStack, weights: ExpertWeights, routing: Routing
    ) -> Iterator[ReadyExperts]:
        layer = self._pools.layer_of[stack]
        self._ops.cache_admit(routing, layer, weights, self._device_cache.cache_state(layer))
        return super().use(stack, weights, routing)


class HostFetchPass(ExpertPass):
    """Has the host read each router's result, and fetch the misses from RAM or disk.

    Each `use` must follow a `start_fetch`. It may block on a disk read, and raises if that failed.
    """

    def __init__(self, pools: ExpertPools, fetcher: HostFetcher) -> None:
        super().__init__(pools)
        self._fetcher = fetcher
        self._started_fetches: dict[ExpertStack, Iterator[ReadyExperts]] = {}

    def plan_prefetch(self, stack: ExpertStack, topk_ids: Tensor, *, is_certain: bool) -> Prefetch:
        """Reads a predicted routing back, for `start_fetch` of the layer before. Blocks."""
        rows_per_expert = np.bincount(self._fetcher.download(topk_ids).ravel())
        return Prefetch(self._pools.layer_of[stack], rows_per_expert, is_certain)

    def start_fetch(self, stack: ExpertStack, topk_ids: Tensor, prefetch: Prefetch | None) -> None:
        """Reads a routing back, and starts to load its misses. Blocks."""
        layer = self._pools.layer_of[stack]
        selected = self._fetcher.download(topk_ids)
        self._started_fetches[stack] = self._fetcher.fetch(layer, selected, prefetch)

    def use(
        self, stack: ExpertStack, weights: ExpertWeights, routing: Routing
    ) -> Iterator[ReadyExperts]:
        return self._started_fetches.pop(stack)
