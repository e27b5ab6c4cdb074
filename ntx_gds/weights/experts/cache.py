"""The expert cache keeps a MoE's routed experts in the VRAM pool, and fills slots on demand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, UnmappedError
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.ops.moe import MAX_MATVEC_ROWS, MoeOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.report import Reporter
from ntx_gds.weights.cores.workers import CoreWorkers
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache, ExpertCacheBuffers
from ntx_gds.weights.experts.disk_tier import DiskTier, ExpertFiles
from ntx_gds.weights.experts.eviction import LfuCounts, expected_distinct_experts
from ntx_gds.weights.experts.expert_pass import (
    DeviceFetchPass,
    ExpertAccess,
    ExpertPass,
    HostFetchPass,
)
from ntx_gds.weights.experts.fill import BackgroundFill, EngineFirstLock, Readers, fill_caches
from ntx_gds.weights.experts.host_fetch import HostFetcher
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement, with_landing_slots
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.experts.ram_tier import RamTier
from ntx_gds.weights.experts.shrink import shrink_pool
from ntx_gds.weights.traffic import Traffic

_ALL_BYTES = 1 << 50
# A pass of so many rows selects most experts. If RAM has room for all, it is quicker to read them
# there in the order of the file.
_ROWS_THAT_END_A_FILL = 256


class ExpertCache:
    """Owns both caches of experts, and lends their state to the host or the device for each pass.

    Its slots lie in `vram`, which is the whole VRAM pool, and it uses those above the floor.
    `max_rows` is the size of the largest pass. Close it before its readers and its backend.

    Attributes:
        all_fit: Every expert has a slot at this floor, so a pass can have RESIDENT access.
        is_filling: The caches have not been full yet.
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
        reporter: Reporter,
        *,
        max_rows: int,
        workers: CoreWorkers | None = None,
    ) -> None:
        assert isinstance(ops, MoeOps)
        if ops.can_post_reads:
            placement = with_landing_slots(placement, top_k)
        self._backend = backend
        self._ops = ops
        self.top_k = top_k
        self._placement = placement
        self._buffers = buffers
        self._max_rows = max_rows
        self._traffic = traffic
        self._reporter = reporter
        self._pools = ExpertPools(backend, stacks, placement, vram, buffers.locations)
        self._lfu = LfuCounts(np.zeros(len(stacks) * self._pools.n_expert))
        self._ram_tier = RamTier(backend, self._pools, reporter)
        self._device_cache = DeviceManagedCache(
            backend, self._pools, self._lfu, buffers, traffic, workers
        )
        self._disk_tier: DiskTier | None = None
        self._background_fill: BackgroundFill | None = None
        self._cleanup = ExitStack()
        self._lock = EngineFirstLock()
        self._engine_done = backend.event()  # It follows all work on slots that are empty now.
        self._floor_has_moved = False  # since the last pass
        self._has_noted_host_decode = False
        self.all_fit = False
        self.is_filling = False
        traffic.sync_counters = self._sync_counters

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def preparing(self, floor: int) -> Iterator[Callable[[], None]]:
        """Does what it can of `load` on a thread, while the block loads other weights.

        It yields the function that `RamTier.preparing` does.
        """
        if self._placement.all_fit(floor):
            yield lambda: None
            return
        with self._ram_tier.preparing() as start_pinning:
            yield start_pinning

    def load(
        self,
        floor: int,
        counts: Array | None,
        source: ExpertFiles,
        readers: Readers,
        advance: Callable[[float], None],
        *,
        quick_start: bool = False,
    ) -> None:
        """Fills the slots above the floor, with the highest counts[layer, expert] first. Blocks.

        With `quick_start`, it leaves what it can of that to `start_background_fill`. The readers
        must stay open, as later misses are read through them.
        """
        self._source = source
        self._readers = readers
        self._fetcher = HostFetcher(
            self._backend,
            self._ops,
            self._pools,
            self._lfu,
            readers.to_vram,
            self.top_k,
            self._traffic,
            max_rows=self._max_rows,
        )
        if counts is not None:
            self._lfu.scores = LfuCounts(counts.ravel()).scores
        for pool in self._pools.all:
            pool.vram.resize(pool.layout.vram_slots(floor))
        self.all_fit = self._placement.all_fit(floor)
        self.is_filling = not self.all_fit
        if self.all_fit:
            self._reload_required_experts(advance)
            return

        self._ram_tier.set_up()
        if quick_start and self._ram_tier.can_fill_later:
            self._reload_required_experts(advance)
        else:
            self._finish_fill(advance)
        self._ram_tier.check_access()
        self._open_disk_tier()

    def start_background_fill(self) -> None:
        """Has a thread fill the caches whenever no pass runs, unless they are full."""
        if self.is_filling:
            self._background_fill = BackgroundFill(self._lock, self._fill_step)
            self._cleanup.callback(self._background_fill.close)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other threads away. A pass lies within it, from the choice of its access on."""
        with self._lock.for_engine():
            if self._background_fill:
                self._background_fill.raise_any_error()
            try:
                yield
            finally:  # The device may still be running a pass that was interrupted.
                if self.is_filling:
                    self._backend.compute.record(self._engine_done)

    def set_floor(self, floor: int) -> None:
        """Keeps to the slots above the floor from now on. Call it between passes.

        Work that is queued on the compute stream after this may overwrite all below the floor.
        If the number of slots changes, this blocks until the device and any file reads are done.
        """
        num_slots = {pool: pool.layout.vram_slots(floor) for pool in self._pools.all}
        if all(count == pool.vram.num_slots for pool, count in num_slots.items()):
            return
        with self.in_use():
            self._return_to_host()
            self._fetcher.finish_prefetches()
            if not self._ram_tier.is_set_up:  # This is the first eviction.
                with self._setting_up("Copying experts to RAM"):
                    self._ram_tier.copy_from_vram(self._pools.rank(self._lfu.scores))
                    self._open_disk_tier()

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
        with self._lock.for_engine():
            self._return_to_host()
            return self.recent_counts()

    def recent_counts(self) -> Array:
        """Returns `counts` as the host last saw them. Any thread may call it."""
        with self._lock.between_passes:
            return self._device_cache.recent_counts().reshape(-1, self._pools.n_expert)

    @property
    def reads_disk(self) -> bool:
        """Tells whether a miss may find its expert missing from RAM too."""
        return self.is_filling or not self._pools.ram_serves_every_miss

    def device_can_fetch(self, num_rows: int) -> bool:
        """Tells whether a pass of so many rows can have DEVICE_FETCH access at this floor."""
        if not self._ram_tier.kernels_can_fetch:
            return False
        # The device needs slots for all of a layer's selected experts at once.
        max_selected = min(num_rows * self.top_k, self._pools.n_expert)
        if self.reads_disk and not (self._disk_tier and self._disk_tier.can_serve(max_selected)):
            return False
        return all(
            pool.vram.num_evictable >= max_selected or pool.vram.num_slots == len(pool.experts)
            for pool in self._pools.all
        )

    @contextmanager
    def one_pass(
        self, access: ExpertAccess, rows: int, layers: int, *, uses_cores: bool = False
    ) -> Iterator[ExpertPass]:
        """Surrounds the queueing of a pass of so many rows and MoE layers.

        If its kernels may have the disk read, leaving the block waits for the device, and raises if
        a read has failed.
        """
        if access is not ExpertAccess.DEVICE_FETCH or self._device_cache.needs_rebase:
            self._return_to_host()
        self._lfu.add_deferred()
        if self._floor_has_moved:
            self._reload_required_experts(advance=None)
            self._floor_has_moved = False

        if access is ExpertAccess.DEVICE_FETCH:
            yield from self._device_pass(uses_cores=uses_cores)
        elif access is ExpertAccess.HOST_FETCH:
            self._start_host_pass(rows)
            yield HostFetchPass(self._pools, self._fetcher)
        else:  # Nothing reads the routing back, so this estimates the hits.
            hits_per_layer = expected_distinct_experts(self._pools.n_expert, self.top_k, rows)
            self._traffic.expert_uses["vram"] += layers * hits_per_layer
            self._pools.refresh_locations()
            yield ExpertPass(self._pools)

    def _device_pass(self, *, uses_cores: bool) -> Iterator[ExpertPass]:
        disk_tier = self._disk_tier
        self._fetcher.finish_prefetches()
        self._device_cache.start_pass()
        if disk_tier:
            disk_tier.start_pass(is_first=self._device_cache.passes == 1)
        try:
            yield DeviceFetchPass(
                self._pools, self._ops, self._device_cache, disk_tier, uses_cores=uses_cores
            )
        finally:
            self._device_cache.end_pass()
            if disk_tier:
                disk_tier.finish_pass()
        if disk_tier:  # The background fill can now take the state back without the device.
            self._device_cache.update_traffic()

    def _start_host_pass(self, rows: int) -> None:
        if self.is_filling and self._pools.ram_serves_every_miss and rows >= _ROWS_THAT_END_A_FILL:
            self._backend.sync()
            with self._setting_up("Loading experts"):
                self._finish_fill(lambda nbytes: None)
        self._pools.refresh_locations()
        if rows == 1 and self._disk_tier and not self._has_noted_host_decode:
            self._has_noted_host_decode = True
            self._reporter.note(
                "A cache has fewer slots than a token needs, so the host fetches experts, layer by "
                "layer. Raise --vram or --ram."
            )

    def _return_to_host(self) -> None:
        """Brings the host's slot maps and LFU counts up to date."""
        if self._device_cache.passes:
            if self._disk_tier:
                self._disk_tier.settle()
            self._device_cache.return_to_host()
        self._lfu.add_deferred()

    def _sync_counters(self) -> None:
        with self._lock.for_engine():
            self._device_cache.update_traffic()

    def _open_disk_tier(self) -> None:
        if not (self.reads_disk and self._ops.can_post_reads and self._ram_tier.kernels_can_fetch):
            return
        try:
            self._disk_tier = DiskTier(
                self._backend,
                self._pools,
                self._device_cache,
                self._buffers,
                self._source,
                self._traffic,
                self._reporter,
            )
        except UnmappedError:
            self._reporter.warn(
                "The driver refused to pin RAM, so the host fetches experts, layer by layer."
            )
            return
        self._cleanup.callback(self._disk_tier.close)

    def _fill(self, max_bytes: int) -> Iterator[int]:
        self._pools.locations_are_stale = True
        max_duplicates = MAX_MATVEC_ROWS * self.top_k if self._ops.can_post_reads else 0
        return fill_caches(self._pools, self._lfu.scores, self._readers, max_bytes, max_duplicates)

    def _finish_fill(self, advance: Callable[[float], None]) -> None:
        for nbytes in self._fill(_ALL_BYTES):
            advance(nbytes)
        self._end_fill()

    def _end_fill(self) -> None:
        self.is_filling = False
        if self._disk_tier and not self.reads_disk:  # From now on the file may change freely.
            self._disk_tier.close()
            self._disk_tier = None

    def _fill_step(self, max_bytes: int) -> bool:
        """Runs on the background thread, and so must leave the compute stream alone."""
        if self.is_filling:
            self._engine_done.sync()  # Wait on the host, because a file read ignores stream order.
            self._return_to_host()
            transfers = list(self._fill(max_bytes))
            if not transfers:
                self._end_fill()
        return self.is_filling

    def _reload_required_experts(self, advance: Callable[[float], None] | None) -> None:
        """Brings in the experts that may not miss. Without `advance`, that counts as traffic."""
        missing = {}
        for pool in self._pools.all:
            needs_all = self.all_fit or pool.layout.always_fits
            missing[pool] = pool.vram.missing(pool.experts if needs_all else pool.vram.locked)
        if not any(len(experts) for experts in missing.values()):
            return
        self._backend.sync()  # Wait on the host, because a file read ignores stream order.
        transfers = self._pools.fill_vram(missing, self._lfu.scores, self._readers.to_vram)
        for source, nbytes in transfers:
            if advance:
                advance(nbytes)
            else:
                self._traffic.streamed_bytes[source] += nbytes

    @contextmanager
    def _setting_up(self, description: str) -> Iterator[None]:
        with self._backend.setting_up(), self._reporter.progress(description, None):
            yield
