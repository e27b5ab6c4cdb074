"""Lets the GPU manage the expert cache: kernels evict, fetch misses, and have the disk read.

That needs no Python between layers, so a whole pass can be one CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import Arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import (
    AWAITED_READS,
    DISK_NOTES_BYTES,
    LANDED_GUESSES,
    LAYER_COUNTERS,
    LOCATION_WORDS,
    MAX_MATVEC_ROWS,
    MISSES,
    USES,
    CacheState,
    ExpertCores,
    ExpertTable,
    RamSlots,
)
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
    state: Tensor  # one `_state_dtype`
    slot_starts: Tensor  # int32: where each slot of the state's `vram_slots` is
    borrowed_rows: Tensor  # scratch for the rows that the GPU takes over from the CPU's cores
    disk_notes: Tensor  # the kernels' notes on their reads
    guessed_ids: Tensor  # int32 [row, top_k]: what a layer predicts for the next


def _state_dtype(stacks: Sequence[ExpertStack]) -> np.dtype[np.void]:
    """Lays out what the host and the device hand each other, so that one copy moves it all."""
    total_experts = sum(stack.n_expert for stack in stacks)
    return np.dtype(
        [
            ("counters", np.int32, (1 + LAYER_COUNTERS * len(stacks),)),  # as in `CacheState`
            ("scores", np.float32, (total_experts,)),  # as in `LfuCounts`
            # These two have the expert in each slot, for each pool in turn.
            ("vram_slots", np.int32, (total_experts,)),
            ("ram_slots", np.int32, (total_experts,)),
            # So many slots of each pool lie above the floor. At worst, each layer has its own pool.
            ("num_slots", np.int32, (len(stacks),)),
        ]
    )


def declare_cache_buffers(
    arena: Arena, stacks: Sequence[ExpertStack], top_k: int
) -> ExpertCacheBuffers:
    total_experts = sum(stack.n_expert for stack in stacks)
    return ExpertCacheBuffers(
        locations=arena.take((total_experts, LOCATION_WORDS), Type.I32),
        state=arena.take((_state_dtype(stacks).itemsize,), Type.I8),
        slot_starts=arena.take((total_experts,), Type.I32),
        borrowed_rows=arena.take((max(stack.expert_bytes for stack in stacks),), Type.I8),
        disk_notes=arena.take((DISK_NOTES_BYTES,), Type.I8),
        guessed_ids=arena.take((MAX_MATVEC_ROWS, top_k), Type.I32),
    )


class DeviceManagedCache:
    """Hands the cache's state to the device, and takes it back. All its transfers block.

    While `passes` is above 0, the device owns the state, and the host's slot maps and LFU counts
    are stale. The host keeps a *snapshot* of the state, which `update_traffic` renews. With a fresh
    one, nothing here needs the device but `start_pass`.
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

        self._snapshot_bytes = backend.alloc_pinned(buffers.state.nbytes)
        (self._snapshot,) = self._snapshot_bytes.view(_state_dtype(pools.stacks))
        self._is_snapshot_fresh = True

        # No tier has more slots in a pool than the pool has experts.
        self._first_slot: dict[SlotPool, int] = {}
        slot_starts = np.zeros(buffers.slot_starts.shape, np.int32)
        next_slot = 0
        for pool in pools.all:
            self._first_slot[pool] = next_slot
            slot_starts[next_slot:][: len(pool.slot_starts)] = pool.slot_starts
            next_slot += len(pool.experts)
        backend.from_host(slot_starts, buffers.slot_starts)

        self.passes = 0  # These have started since the device took over.
        self._counters_in_traffic = self._snapshot["counters"].copy()

    def expert_table(self, layer: int, *, with_cores: bool) -> ExpertTable:
        """Returns the table with which kernels fetch a layer's misses, or share them out."""
        pool = self._pools.by_layer[layer]
        table = self._pools.expert_table(layer)._replace(host_slots=pool.mapped_host)
        if not with_cores:
            return table
        assert self._workers
        cores = ExpertCores(
            share=self._workers.mapped_shares.rows(layer, 1),
            host_slots=pool.host_tensor,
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
            scores=self._on_device("scores", Type.F32),
            slot_to_expert=self._on_device("vram_slots").rows(first_slot, max_slots),
            slot_starts=self._buffers.slot_starts.rows(first_slot, max_slots),
            num_slots=self._on_device("num_slots").rows(self._pools.all.index(pool), 1),
            counters=self._on_device("counters"),
        )

    def ram_slots(self, layer: int) -> RamSlots:
        """Returns the slots in RAM for a layer's experts."""
        pool = self._pools.by_layer[layer]
        holders = self._on_device("ram_slots").rows(self._first_slot[pool], pool.ram.num_slots)
        return RamSlots(holders, pool.host_tensor)

    def start_pass(self) -> None:
        """Makes sure that the device owns the state for one more pass."""
        if not self.passes:
            self._upload_state()
        self.passes += 1

    def end_pass(self) -> None:
        """Notes that a pass is queued, after which the snapshot is stale."""
        self._is_snapshot_fresh = False

    @property
    def needs_rebase(self) -> bool:
        """Tells whether the host must take the state back before the next pass."""
        return self.passes == _MAX_DEVICE_PASSES

    def update_traffic(self) -> None:
        """Adds the hits and misses that the device has counted since the last call."""
        if self._is_snapshot_fresh:
            return
        self._backend.compute.download(self._buffers.state, self._snapshot_bytes)
        self._backend.compute.sync()
        self._is_snapshot_fresh = True

        counters = self._snapshot["counters"].copy()
        by_layer = (counters - self._counters_in_traffic)[1:].reshape(-1, LAYER_COUNTERS)
        self._counters_in_traffic = counters
        totals = by_layer.sum(axis=0).tolist()
        disk_uses = totals[AWAITED_READS] + totals[LANDED_GUESSES]
        self._traffic.expert_uses["vram"] += totals[USES] - totals[MISSES]
        self._traffic.expert_uses["ram"] += totals[MISSES] - disk_uses
        self._traffic.expert_uses["disk"] += disk_uses

        misses_in_ram = by_layer[:, MISSES] - by_layer[:, AWAITED_READS]
        all_core_bytes = self._workers.expert_bytes if self._workers else 0
        core_bytes = all_core_bytes - self._core_bytes_in_traffic
        self._core_bytes_in_traffic = all_core_bytes
        self._traffic.cpu_bytes += core_bytes
        self._traffic.streamed_bytes["ram"] += int(misses_in_ram @ self._expert_bytes) - core_bytes

    def recent_counts(self) -> Array:
        """Returns the use counts as of the last snapshot, or the host's if those are newer."""
        if not self.passes:
            return self._lfu.counts()
        lfu = LfuCounts(np.zeros(self._lfu.scores.shape))
        self._read_scores_into(lfu)
        return lfu.counts()

    def return_to_host(self) -> None:
        """Brings the host's slot maps and LFU counts up to date. No read may be in flight."""
        self.update_traffic()
        self._read_scores_into(self._lfu)
        for pool, first_slot in self._first_slot.items():
            for slots, field in ((pool.vram, "vram_slots"), (pool.ram, "ram_slots")):
                holders = self._snapshot[field][first_slot:][: slots.num_slots]
                slots.replace_all(np.maximum(holders, NONE))  # This empties the slots of guesses.
        self._pools.locations_are_stale = True
        self.passes = 0

    def _read_scores_into(self, lfu: LfuCounts) -> None:
        """Takes counts whose clock stands at 0, as the host's did when the device took over."""
        lfu.scores[:] = self._snapshot["scores"]
        lfu.decay(int(self._snapshot["counters"][0]))

    def _upload_state(self) -> None:
        self._lfu.rebase()
        snapshot = self._snapshot
        snapshot["counters"][:] = 0
        self._counters_in_traffic[:] = 0
        snapshot["scores"][:] = self._lfu.scores
        for index, (pool, first_slot) in enumerate(self._first_slot.items()):
            snapshot["num_slots"][index] = pool.vram.num_slots
            snapshot["vram_slots"][first_slot:][: pool.vram.num_slots] = pool.vram.slot_to_expert
            snapshot["ram_slots"][first_slot:][: pool.ram.num_slots] = pool.ram.slot_to_expert
        self._backend.from_host(self._snapshot_bytes, self._buffers.state)
        self._pools.upload_locations()

    def _on_device(self, field: str, dtype: Type = Type.I32) -> Tensor:
        values = self._snapshot[field]
        offset = values.ctypes.data - self._snapshot_bytes.ctypes.data
        return self._buffers.state.view(offset, values.shape, dtype)
