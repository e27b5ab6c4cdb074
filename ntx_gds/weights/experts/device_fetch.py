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
from ntx_gds.backend.ops.moe import LOCATION_WORDS, CacheState, ExpertCores, ExpertTable
from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.cores.workers import CoreWorkers
from ntx_gds.weights.experts.eviction import NONE, LfuCounts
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
    slot_starts: Tensor  # int32: where each of those slots is
    num_slots: Tensor  # int32: how many slots of each pool lie above the floor
    counters: Tensor  # int32: the passes, and then each layer's uses and misses
    borrowed_rows: Tensor  # scratch for the rows that the GPU takes over from the CPU's cores


def declare_cache_buffers(arena: Arena, stacks: Sequence[ExpertStack]) -> ExpertCacheBuffers:
    total_experts = sum(stack.n_expert for stack in stacks)
    return ExpertCacheBuffers(
        locations=arena.take((total_experts, LOCATION_WORDS), Type.I32),
        scores=arena.take((total_experts,), Type.F32),
        slot_to_expert=arena.take((total_experts,), Type.I32),
        slot_starts=arena.take((total_experts,), Type.I32),
        num_slots=arena.take((len(stacks),), Type.I32),  # At worst, each layer has its own pool.
        counters=arena.take((1 + 2 * len(stacks),), Type.I32),
        borrowed_rows=arena.take((max(stack.expert_bytes for stack in stacks),), Type.I8),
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
        workers: CoreWorkers | None,
    ) -> None:
        self._backend = backend
        self._pools = pools
        self._lfu = lfu
        self._buffers = buffers
        self._traffic = traffic
        self._workers = workers
        self._core_bytes_in_traffic = 0
        self._expert_bytes = np.array([stack.expert_bytes for stack in pools.stacks])

        self._first_slot: dict[SlotPool, int] = {}
        next_slot = 0
        for pool in pools.all:
            self._first_slot[pool] = next_slot
            next_slot += len(pool.slot_starts)
        slot_starts = np.concatenate([pool.slot_starts for pool in pools.all])
        backend.from_host(slot_starts.astype(np.int32), buffers.slot_starts)

        self.passes = 0  # These have started since the device took over.
        self._passes_in_traffic = 0
        self._counters_in_traffic = np.zeros(buffers.counters.shape, np.int32)

    def expert_table(self, layer: int, *, with_cores: bool) -> ExpertTable:
        """Returns the table with which kernels fetch a layer's misses, or share them out."""
        pool = self._pools.by_layer[layer]
        table = self._pools.expert_table(layer)._replace(host_slots=pool.mapped_host)
        if not with_cores:
            return table
        assert self._workers
        cores = ExpertCores(
            share=self._workers.mapped_shares.rows(layer, 1),
            host_slots=Tensor(pool.host.ctypes.data, pool.host.shape),
            scratch=self._buffers.borrowed_rows,
        )
        return table._replace(cores=cores)

    def cache_state(self, layer: int) -> CacheState:
        """Returns a layer's view of the state, which is the same at every floor."""
        pool = self._pools.by_layer[layer]
        first_slot = self._first_slot[pool]
        max_slots = len(pool.slot_starts)
        return CacheState(
            locations=self._buffers.locations,
            scores=self._buffers.scores,
            slot_to_expert=self._buffers.slot_to_expert.rows(first_slot, max_slots),
            slot_starts=self._buffers.slot_starts.rows(first_slot, max_slots),
            num_slots=self._buffers.num_slots.rows(self._pools.all.index(pool), 1),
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

        missed_bytes = int(misses_by_layer @ self._expert_bytes)
        all_core_bytes = self._workers.expert_bytes if self._workers else 0
        core_bytes = all_core_bytes - self._core_bytes_in_traffic
        self._traffic.cpu_bytes += core_bytes
        self._traffic.streamed_bytes["ram"] += missed_bytes - core_bytes
        self._core_bytes_in_traffic = all_core_bytes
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
        slot_to_expert = self._read_int32(self._buffers.slot_to_expert)
        for pool, first_slot in self._first_slot.items():
            pool.vram.replace_all(slot_to_expert[first_slot:][: pool.vram.num_slots])
        self.passes = 0

    def _upload_state(self) -> None:
        self._passes_in_traffic = 0
        self._counters_in_traffic[:] = 0
        self._lfu.rebase()
        self._pools.upload_locations()
        self._backend.from_host(self._counters_in_traffic, self._buffers.counters)
        self._backend.from_host(self._lfu.scores.astype(np.float32), self._buffers.scores)

        slot_to_expert = np.full(self._buffers.slot_to_expert.shape, NONE, np.int32)
        for pool, first_slot in self._first_slot.items():
            slot_to_expert[first_slot:][: pool.vram.num_slots] = pool.vram.slot_to_expert
        num_slots = np.array([pool.vram.num_slots for pool in self._pools.all], np.int32)
        self._backend.from_host(slot_to_expert, self._buffers.slot_to_expert)
        self._backend.from_host(num_slots, self._buffers.num_slots)

    def _read_int32(self, tensor: Tensor) -> Array:
        return self._backend.to_host(tensor).view(np.int32)
