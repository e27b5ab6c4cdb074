"""Connects kernels to the native reader, so that they can use experts that are on disk."""

import ctypes
import os
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import ExpertDisk
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.mirrored_reader import MirrorCopy
from ntx_gds.io.reader import IOPath
from ntx_gds.modelfile.open_file import OpenFiles
from ntx_gds.native.read_queue import MAX_GUESSES, ReadQueue
from ntx_gds.report import Reporter
from ntx_gds.weights.disk.reader import ExpertReader
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache, ExpertCacheBuffers
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.traffic import Traffic

# A display's watchdog allows a kernel some seconds. Any longer wait is the stream's, which has no
# limit.
PATIENCE_S = 0.1
_SLOTS_PER_GUESS = 4  # Guesses may hold one in so many of a pool's slots in RAM.


class ExpertFiles(NamedTuple):
    """Says from where and how experts are read."""

    files: OpenFiles
    mirrors: tuple[MirrorCopy, ...]
    io_path: IOPath
    is_pool_registered: bool = False  # Only then may reads go straight to VRAM.


class Guess(NamedTuple):
    """Names the experts that a layer is likely to select. A wrong one only costs a read."""

    layer: int
    topk_ids: Tensor  # int32 [row, guess]


class DiskTier:
    """Owns the read queue and its reader. Close it before the slots in either tier are freed.

    Kernels must be able to address every slot in RAM.
    """

    def __init__(
        self,
        backend: Backend,
        pools: ExpertPools,
        device_cache: DeviceManagedCache,
        buffers: ExpertCacheBuffers,
        source: ExpertFiles,
        traffic: Traffic,
        reporter: Reporter,
    ) -> None:
        """Raises UnmappedError if kernels could not reach the queue."""
        self._backend = backend
        self._pools = pools
        self._device_cache = device_cache
        self._buffers = buffers
        self._traffic = traffic
        queue_memory, self._queue = backend.alloc_mapped(ctypes.sizeof(ReadQueue))
        self._pass_ended = backend.event()

        self._missable = [pool for pool in pools.all if not pool.layout.always_fits]
        self._min_ram_slots = min(pool.ram.num_slots for pool in self._missable)
        self._max_guesses = min(self._min_ram_slots // _SLOTS_PER_GUESS, MAX_GUESSES)

        vram_route = None
        if source.is_pool_registered:
            vram_route = backend.open_vram_route(pools.vram, source.io_path)
        self._reads_to_vram = vram_route is not None
        self._reader = ExpertReader(
            queue_memory,
            pools.extents,
            source.files,
            source.mirrors,
            source.io_path,
            reporter,
            vram_route=vram_route,
            poller_cpus=sorted(os.sched_getaffinity(0).difference(backend.worker_cpus)),
        )
        self._totals_in_traffic = self._reader.totals()

    def close(self) -> None:
        self._reader.close()

    def can_serve(self, max_selected: int) -> bool:
        """Tells whether RAM has room for a layer that selects so many experts."""
        return max_selected + self._max_guesses <= self._min_ram_slots

    def expert_disk(self, layer: int, guess: Guess | None) -> ExpertDisk:
        return ExpertDisk(
            queue=self._queue,
            notes=self._buffers.disk_notes,
            patience_s=PATIENCE_S,
            reads_to_vram=self._reads_to_vram,
            locations=self._buffers.locations,
            ram=self._device_cache.ram_slots(layer),
            max_guesses=self._max_guesses,
            guessed_ids=guess.topk_ids if guess else None,
            next_ram=self._device_cache.ram_slots(guess.layer) if guess else None,
        )

    def start_pass(self, *, is_first: bool) -> None:
        """Wakes the reader. `is_first` means that the device has just taken the cache over."""
        if is_first:
            notes = self._buffers.disk_notes
            self._backend.from_host(np.zeros(notes.nbytes, np.uint8), notes)
        self._reader.begin_pass()

    def finish_pass(self) -> None:
        """Blocks until the device has run the pass. Raises NtxError if a read has failed."""
        # This wait sleeps, and so leaves Python's core to the reader's polling. If Ctrl-C cuts it
        # short, the reader must go on polling, or the stream would wait for it for ever.
        self._backend.compute.record(self._pass_ended)
        self._pass_ended.sync()
        self._reader.end_pass()
        self._update_traffic()

    def settle(self) -> None:
        """Drops all guesses, and blocks until no read is in flight. It needs no device call."""
        self._reader.settle()
        self._update_traffic()

    def _update_traffic(self) -> None:
        totals = self._reader.totals()
        old = self._totals_in_traffic
        self._totals_in_traffic = totals
        self._traffic.streamed_bytes["disk"] += totals.nbytes - old.nbytes
        self._traffic.disk_wait_s += totals.busy_s - old.busy_s
        self._traffic.disk_stall_s += totals.urgent_s - old.urgent_s
