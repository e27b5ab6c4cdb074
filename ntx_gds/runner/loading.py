"""Reads the weights that a plan keeps in VRAM and RAM, and opens what streams the others."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.io.mirrored_reader import open_mirrored
from ntx_gds.io.reader import HostReader, IOChoice, IOPath, Reader
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.plan import Plan
from ntx_gds.report import Reporter
from ntx_gds.runner.pool import VramPool
from ntx_gds.weights.embedding import Embedding
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.disk_tier import ExpertFiles
from ntx_gds.weights.experts.fill import Readers
from ntx_gds.weights.experts.warm_start import CountSaver, read_counts, save_counts
from ntx_gds.weights.placement import Tier
from ntx_gds.weights.store import WeightStore

_CACHES: tuple[Tier, ...] = ("vram", "ram")


class Loaded(NamedTuple):
    """Has the embedding table, and says by which path so many bytes were read in what time."""

    embedding: Embedding
    io_path: IOPath
    nbytes: int
    seconds: float


class Loader:
    """Loads one model into an empty pool. `cleanup` gets all that must be closed afterwards."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        plan: Plan,
        pool: VramPool,
        reporter: Reporter,
        cleanup: ExitStack,
    ) -> None:
        self._model = model
        self._backend = backend
        self._plan = plan
        self._pool = pool
        self._reporter = reporter
        self._cleanup = cleanup

    def load(self, weights: WeightStore, experts: ExpertCache | None, io: IOChoice) -> Loaded:
        """Fills the store and any expert cache, and makes them the pool's tenants. Blocks."""
        plan = self._plan
        reader_cleanup = self._cleanup.enter_context(ExitStack())
        reader, host_reader = self._open_readers(io, reader_cleanup)
        embedding = Embedding(self._model.embedding, host_reader)

        weight_bytes = self._pool.weight_bytes
        nbytes = weight_bytes["vram"] + weight_bytes["ram"]
        if plan.quick_start and not plan.experts.all_fit(self._pool.floor):
            nbytes -= sum(plan.experts.bytes_in(tier, self._pool.floor) for tier in _CACHES)
        if plan.embedding_in_ram:
            nbytes += self._model.embedding.nbytes
        loaded_bytes = 0
        started = time.perf_counter()
        with self._reporter.progress("Loading", nbytes, in_bytes=True) as advance_bar:

            def advance(step_bytes: float) -> None:
                nonlocal loaded_bytes
                loaded_bytes += int(step_bytes)
                advance_bar(step_bytes)

            readers = Readers(reader, host_reader)
            self._load_units(weights, embedding, experts, readers, advance)
            self._pool.tenants.append(weights)
            if experts:
                self._load_experts(experts, readers, advance)
                self._pool.tenants.append(experts)
        seconds = time.perf_counter() - started

        if "disk" not in plan.placement.ring_bytes and not experts:
            reader_cleanup.close()  # This frees KvikIO's threads and pinned buffers.
        return Loaded(embedding, reader.path, loaded_bytes, seconds)

    def _open_readers(
        self, io: IOChoice, reader_cleanup: ExitStack
    ) -> tuple[Reader[Tensor], Reader[Array]]:
        """Returns a reader into VRAM, which `reader_cleanup` closes, and one into RAM."""
        files = self._model.file.shards
        mirrors = self._plan.mirrors
        reporter = self._reporter
        reader = open_mirrored(
            lambda copy: self._backend.open_reader(copy, io), files, mirrors, reporter
        )
        reader_cleanup.callback(reader.close)
        host_reader = open_mirrored(
            lambda copy: HostReader(copy, reader.path, reporter), files, mirrors, reporter
        )
        self._cleanup.callback(host_reader.close)
        return reader, host_reader

    def _load_units(
        self,
        weights: WeightStore,
        embedding: Embedding,
        experts: ExpertCache | None,
        readers: Readers,
        advance: Callable[[float], None],
    ) -> None:
        """Loads all but the experts, whose RAM is prepared meanwhile."""
        with ExitStack() as stack:
            start_pinning = None
            if experts:
                start_pinning = stack.enter_context(experts.preparing(self._pool.floor))

            def after_read(nbytes: float) -> None:
                advance(nbytes)
                # Under a limit on pinning, KvikIO's buffers and the units come first. KvikIO has
                # all of its buffers by the end of the first read.
                if start_pinning and "ram" not in self._plan.placement.ring_bytes:
                    start_pinning()

            weights.load(readers.to_vram, readers.to_ram, after_read, self._cleanup)
            if self._plan.embedding_in_ram:
                embedding.load(advance)

    def _load_experts(
        self, experts: ExpertCache, readers: Readers, advance: Callable[[float], None]
    ) -> None:
        plan = self._plan
        file = self._model.file
        stacks = self._model.expert_layers
        # cuFile registers only whole allocations, and BAR1 may have no room for a large KV cache.
        registers_pool = plan.experts.bytes_in("disk", plan.max_floor) > 0
        if registers_pool:
            readers.to_vram.register(self._pool.memory)

        self._cleanup.callback(experts.close)
        experts.load(
            self._pool.floor,
            read_counts(file, stacks) if plan.warm_start else None,
            ExpertFiles(file.shards, plan.mirrors, readers.to_vram.path, registers_pool),
            readers,
            advance,
            quick_start=plan.quick_start,
        )
        if plan.warm_start:
            self._cleanup.callback(self._save_expert_counts, experts)
            self._cleanup.enter_context(closing(CountSaver(file, stacks, experts.recent_counts)))

    def _save_expert_counts(self, experts: ExpertCache) -> None:
        with suppress(NtxError):  # A device that has failed cannot give the counts back.
            save_counts(self._model.file, self._model.expert_layers, experts.counts())
