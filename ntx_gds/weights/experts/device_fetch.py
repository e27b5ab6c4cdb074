"""Lets the GPU manage the expert cache: kernels evict, and copy misses from pinned RAM.

That needs no sync with the host, so a whole pass can be one CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import Arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import LOCATION_WORDS, CacheState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.experts.eviction import LfuCounts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.pools import ExpertPools, SlotPool
from ntx_gds.weights.traffic import Traffic

# Scores grow with time, and the device's are float32. So the host rebases them this often.
_MAX_DEVICE_PASSES = 1 << 14


@dataclass(frozen=True)
class ExpertCacheBuffers:
    """Holds the expert cache's state on the device. Expert ids count across all layers."""

    locations: Tensor  # int32 [expert, LOCATION_WORDS]
    scores: Tensor  # float32 [expert], as in `LfuCounts`
    slot_to_expert: Tensor  # int32: the VRAM slots of each pool in turn
    counters: Tensor  # int32: the passes, and then each layer's uses and misses


def declare_cache_buffers(arena: Arena, stacks: Sequence[ExpertStack]) -> ExpertCacheBuffers:
    total_experts = sum(stack.n_expert for stack in stacks)
    return ExpertCacheBuffers(
        locations=arena.take((total_experts, LOCATION_WORDS), Type.I32),
        scores=arena.take((total_experts,), Type.F32),
        slot_to_expert=arena.take((total_experts,), Type.I32),
        counters=arena.take((1 + 2 * len(stacks),), Type.I32),
    )


class DeviceManagedCache:
    """Hands the cache's state to the device, and takes it back. All its transfers block.

    While `passes` is above 0, the device owns the state, and the host's slot maps and LFU counts
    are stale.
    """

    def __init__(
        self,
        backend: Backend,
        pools: ExpertPools,
        lfu: LfuCounts,
        buffers: ExpertCacheBuffers,
        traffic: Traffic,
    ) -> None:
        self._backend = backend
        self._pools = pools
        self._lfu = lfu
        self._buffers = buffers
        self._traffic = traffic
        self._expert_bytes = np.array([stack.expert_bytes for stack in pools.stacks])

        self._slot_to_expert: dict[SlotPool, Tensor] = {}
        first_slot = 0
        for pool in pools.all:
            num_slots = pool.sizes.vram_slots
            self._slot_to_expert[pool] = buffers.slot_to_expert.rows(first_slot, num_slots)
            first_slot += num_slots

        self.passes = 0  # These have started since the device took over.
        self._passes_in_traffic = 0
        self._counters_in_traffic = np.zeros(buffers.counters.shape, np.int32)

    def cache_state(self, layer: int) -> CacheState:
        pool = self._pools.by_layer[layer]
        return CacheState(
            locations=self._buffers.locations,
            scores=self._buffers.scores,
            slot_to_expert=self._slot_to_expert[pool].rows(0, pool.vram.num_evictable),
            counters=self._buffers.counters,
        )

    def start_pass(self) -> None:
        """Makes sure that the device owns the state for one more pass."""
        if self.passes == _MAX_DEVICE_PASSES:
            self.return_to_host()
        if not self.passes:
            self._upload_state()
        self.passes += 1

    def update_traffic(self) -> None:
        """Adds the hits and misses that the device has counted since the last call."""
        if self._passes_in_traffic >= self.passes:
            return
        counters = self._read_int32(self._buffers.counters)
        new_counts = counters - self._counters_in_traffic
        uses_by_layer = new_counts[1::2]
        misses_by_layer = new_counts[2::2]
        hits_by_layer = uses_by_layer - misses_by_layer
        self._traffic.expert_uses["vram"] += int(hits_by_layer.sum())
        self._traffic.expert_uses["ram"] += int(misses_by_layer.sum())
        self._traffic.streamed_bytes["ram"] += int(misses_by_layer @ self._expert_bytes)
        self._counters_in_traffic = counters
        self._passes_in_traffic = self.passes

    def return_to_host(self) -> None:
        """Brings the host's slot maps and LFU counts up to date, if the device owns the state."""
        if not self.passes:
            return
        self.update_traffic()
        self._lfu.scores[:] = self._backend.to_host(self._buffers.scores)
        device_passes = int(self._counters_in_traffic[0])
        self._lfu.decay(device_passes)
        for pool, slot_to_expert in self._slot_to_expert.items():
            pool.vram.replace_all(self._read_int32(slot_to_expert))
        self._pools.upload_locations()  # This clears the marks that kernels put on misses.
        self.passes = 0

    def _upload_state(self) -> None:
        self._passes_in_traffic = 0
        self._counters_in_traffic[:] = 0
        self._lfu.rebase()
        self._pools.upload_locations()
        self._backend.from_host(self._counters_in_traffic, self._buffers.counters)
        self._backend.from_host(self._lfu.scores.astype(np.float32), self._buffers.scores)
        for pool, slot_to_expert in self._slot_to_expert.items():
            self._backend.from_host(pool.vram.slot_to_expert.astype(np.int32), slot_to_expert)

    def _read_int32(self, tensor: Tensor) -> Array:
        return self._backend.to_host(tensor).view(np.int32)
