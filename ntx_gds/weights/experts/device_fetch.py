"""The device's way to fill slots: while it has the cache's books, kernels choose victims and copy misses from RAM."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import Layout
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import LOCATION_WORDS, CacheState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.experts.eviction import UseCounts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.traffic import Traffic

_LONGEST_LOAN = 1 << 14  # in passes. Scores grow with time, and the device's have only 24 bits


def cache_state_layout(stacks: Sequence[ExpertStack]) -> Layout:
    experts = sum(stack.experts for stack in stacks)
    return {
        "expert_places": ((experts, LOCATION_WORDS), Type.I32),
        "expert_scores": ((experts,), Type.F32),
        "expert_holders": ((experts,), Type.I32),
        "expert_tally": ((1 + 2 * len(stacks),), Type.I32),
    }


class DeviceManagedCache:
    """All its transfers block."""

    def __init__(
        self,
        backend: Backend,
        pools: ExpertPools,
        uses: UseCounts,
        buffers: Mapping[str, Tensor],
        traffic: Traffic,
    ) -> None:
        self._backend, self._pools, self._uses, self._traffic = backend, pools, uses, traffic
        self._scores, self._tally = buffers["expert_scores"], buffers["expert_tally"]
        starts = zip(
            pools.all, accumulate((pool.sizes.vram for pool in pools.all), initial=0), strict=False
        )
        self._holders = {
            pool: buffers["expert_holders"].rows(start, pool.sizes.vram) for pool, start in starts
        }
        self._expert_bytes = np.array([stack.expert_bytes for stack in pools.stacks])
        self._counted = np.zeros(self._tally.shape, np.int32)
        self.passes = self._passes_counted = 0  # since it began

    def books(self, layer: int) -> CacheState:
        return CacheState(
            self._pools.places,
            self._scores,
            self._holders[self._pools.of_layer[layer]],
            self._tally,
        )

    def extend(self) -> None:
        """For one more pass."""
        if self.passes == _LONGEST_LOAN:
            self.end()
        if not self.passes:
            self._counted[:] = self._passes_counted = 0
            self._uses.rebase()
            self._pools.send_places()
            self._backend.from_host(self._counted, self._tally)
            self._backend.from_host(self._uses.scores.astype(np.float32), self._scores)
            for pool, holders in self._holders.items():
                self._backend.from_host(pool.vram.holders.astype(np.int32), holders)
        self.passes += 1

    def count(self) -> None:
        """Brings the traffic up to date."""
        if self._passes_counted < self.passes:
            tally = self._read(self._tally)
            uses, misses = (tally - self._counted)[1:].reshape(-1, 2).T
            self._traffic.expert_uses.update(
                {"vram": int((uses - misses).sum()), "ram": int(misses.sum())}
            )
            self._traffic.streamed_bytes["ram"] += int(misses @ self._expert_bytes)
            self._counted, self._passes_counted = tally, self.passes

    def end(self) -> None:
        if self.passes:
            self.count()
            self._uses.scores[:] = self._backend.to_host(self._scores)
            self._uses.start_pass(int(self._counted[0]))
            for pool, holders in self._holders.items():
                pool.vram.replace(self._read(holders))
            self._pools.send_places()  # with no misses marked
            self.passes = 0

    def _read(self, indices: Tensor) -> Array:
        return self._backend.to_host(indices).view(np.int32)
