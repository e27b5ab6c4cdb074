"""A loaded model, and the one forward pass."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import allocate_arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import LOGIT_ROWS, Rows
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.io.mirrored_reader import open_mirrored
from ntx_gds.io.reader import HostReader, IOChoice
from ntx_gds.kvcache.offloaded import OffloadedKV
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.kvcache.recurrent_state import RecurrentStates
from ntx_gds.kvcache.storage import KVStorage, ResidentKV
from ntx_gds.models.blocks.base import ForwardContext
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.plan import Plan
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata
from ntx_gds.runner.expert_prefetch import ExpertPrefetch
from ntx_gds.runner.idle_vram import IdleMemory
from ntx_gds.weights.embedding import Embedding
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.warm_start import read_counts, save_counts
from ntx_gds.weights.self_draft import SelfDraftWeights
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.traffic import Traffic

_MAX_REPLAYED_ROWS = 512  # past this, launching costs nothing beside the work


class ModelRunner:
    """Close it before its backend. After an error in a pass it can only be closed."""

    def __init__(
        self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice, reporter: Reporter
    ) -> None:
        self.model, self.backend, self.plan = model, backend, plan
        capacity, recurrent = plan.capacity, bool(model.recurrent)
        self.pages = PagePool(
            capacity.pages, recurrent * capacity.sequences, recurrent * capacity.tree_nodes
        )
        self.ops = backend.make_ops(model.dims, plan.chunk_rows)
        self.weights = WeightStore(backend, model.units, model.fixed, plan.placement)
        self._buffers = b = allocate_arena(backend, plan.buffers)
        self._embedded, self._description, self._indices = (
            Staging(backend, b[name]) for name in ("embedded", "description", "indices")
        )
        self.states = (
            RecurrentStates(backend, self.ops, model, b["states"], b["records"], self._indices)
            if recurrent
            else None
        )
        self.kv: KVStorage = (
            OffloadedKV(backend, model, b["kv"], capacity.pages, reporter)
            if capacity.kv_in_ram
            else ResidentKV(
                backend, self.ops, model, b["kv"], b["moved_entries"], self._indices, self.states
            )
        )
        self._experts = None
        if model.moe_config:
            used = model.moe_config.router.top_k
            self._experts = ExpertCache(
                backend, self.ops, model.expert_layers, used, plan.experts, b, self.weights.traffic
            )
        self._expert_prefetch = ExpertPrefetch(backend, on_disk=bool(plan.experts.bytes_in("disk")))
        caches, memories, scales = (
            self.kv.caches,
            self.states.by_block if self.states else {},
            self._send_scales(),
        )
        self._state = ForwardContext(
            self.ops, self.weights, self._experts, b["x"], b["angles"], b, scales, caches, memories
        )
        self._self_draft, self._idle = (
            SelfDraftWeights(self.weights),
            IdleMemory(self.ops, b["x"], self.kv),
        )
        self._layer_done = backend.event(), backend.event()
        backend.from_host(model.rope.angles(b["angles"].shape[0]), b["angles"])
        with ExitStack() as cleanup:
            self._load(io, reporter, cleanup)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        with self._cleanup:
            self.backend.sync()

    def _send_scales(self) -> dict[str, Tensor]:
        scales = {}
        for name, value in self.model.scales.items():
            scales[f"{name}.scale"] = scale = self._buffers[f"{name}.scale"]
            self.backend.from_host(np.array([value], np.float32), scale)
        return scales

    def _load(self, io: IOChoice, reporter: Reporter, cleanup: ExitStack) -> None:
        files, held = self.model.file.shards, self.plan.weight_bytes
        device_reads = cleanup.enter_context(ExitStack())
        reader = open_mirrored(
            lambda each: self.backend.open_reader(each, io), files, self.plan.mirrors, reporter
        )
        device_reads.callback(reader.close)
        host_reader = open_mirrored(
            lambda each: HostReader(each, reader.path, reporter), files, self.plan.mirrors, reporter
        )
        cleanup.callback(host_reader.close)
        self.io_path, self._embedding = reader.path, Embedding(self.model.embedding, host_reader)
        self.loaded_bytes = (
            held["vram"] + held["ram"] + self.plan.embedding_in_ram * self.model.embedding.nbytes
        )
        started = time.perf_counter()
        with reporter.progress("Loading", self.loaded_bytes, in_bytes=True) as advance:
            self.weights.load(reader, host_reader, advance, reporter, cleanup)
            if experts := self._experts:
                file, stacks, warm = self.model.file, self.model.expert_layers, self.plan.warm_start
                experts.load(
                    read_counts(file, stacks) if warm else None,
                    reader,
                    host_reader,
                    advance,
                    reporter,
                )
                if warm:
                    cleanup.callback(self._save_counts, experts)
            if self.plan.embedding_in_ram:
                self._embedding.load(advance)
        self.load_s = time.perf_counter() - started
        self.backend.use_spare(self.weights.resident, self.plan.spare_bytes)
        if self._experts and self._experts.is_resident:
            self.backend.use_spare(self._experts.device, self.plan.spare_bytes)
        if not (
            held["disk"] or self._experts
        ):  # KvikIO's settings are the process's, and another engine may want them
            device_reads.close()
        self.weights.start_streaming(self._idle.regions)
        if self.plan.placement.copy_bytes:
            copies = self._self_draft.copy_streamed(
                self.backend, self.ops, self.model.units, reporter
            )
            self.backend.use_spare(copies, self.plan.spare_bytes)
            self.weights.traffic = Traffic()

    def _save_counts(self, experts: ExpertCache) -> None:
        with suppress(NtxError):  # a device that has failed cannot give them back
            save_counts(self.model.file, self.model.expert_layers, experts.counts())

    def forward(
        self,
        batch: Batch,
        advance: Callable[[float], None] | None = None,
        *,
        self_draft: bool = False,
    ) -> None:
        """Queues the layers, and blocks only for the disk. With `advance`, it calls that as each layer ends.

        With `sketch`, it uses only what is in VRAM, so its logits and cache entries are good for drafting alone.
        """
        chunks, state = (
            self._send(batch),
            self._state._replace(weights=self._self_draft) if self_draft else self._state,
        )
        if self.states and batch.snapshots:
            state = state._replace(after_chunk=self.states.saver(batch.snapshots))
        # A graph freezes addresses, and cannot wait for the disk or the host.
        host_fetches = self._experts and not self._experts.start_pass(
            len(batch.tokens), len(self.model.expert_layers)
        )
        streams = (
            host_fetches or self.plan.kv_ram_bytes or (self.plan.placement.slots and not self_draft)
        )
        # To guess, the next layer's router must be at hand. Besides, streamed attention leaves a link no idle time.
        if host_fetches and not self.plan.placement.slots:
            if len(batch.tokens) == 1 and not (
                self.plan.kv_ram_bytes or batch.snapshots or any(batch.tree_mask)
            ):
                state = state._replace(
                    run_graph_piece=partial(self.backend.run_graph, piece=True)
                )  # all such rows are alike
            with self._expert_prefetch.one_pass(len(batch.tokens)) as on:
                self._layers(state._replace(prefetch_experts=on), batch, chunks, advance)
        elif advance or streams or batch.snapshots or len(batch.tokens) > _MAX_REPLAYED_ROWS:
            self._layers(state, batch, chunks, advance)
        else:
            self.backend.run_graph(chunks, lambda: self._layers(state, batch, chunks, None))

    def forward_mtp(self, batch: Batch, hidden: Sequence[int] | Array) -> None:
        """Queues the multi-token-prediction layer, whose results are normed.

        Each token is joined with a row of the last pass, or with an earlier result.
        """
        x, joined = self._state.x, self._buffers["hidden"]
        if isinstance(hidden, np.ndarray):
            self.backend.from_host(hidden, joined.rows(0, len(hidden)))
        else:
            for _, run in groupby(enumerate(hidden), lambda pair: pair[1] - pair[0]):
                (to, first), *rest = run
                self.backend.compute.copy(
                    x.rows(first, 1 + len(rest)), joined.rows(to, 1 + len(rest))
                )
        chunks = self._send(batch)
        for rows in () if isinstance(hidden, np.ndarray) else chunks:
            self.model.final_norm(self._state, rows.of(joined))
        if self._experts:
            self._experts.start_pass(len(batch.tokens), 1)
        self.model.run_mtp(self._state, chunks)

    def residual(self, rows: int, first: int = 0) -> Array:
        """Rows of the batch, after the layers queued so far. Blocks."""
        return self.backend.to_host(self._state.x.rows(first, rows))

    def set_residual(self, values: Array) -> None:
        """Blocks."""
        self.backend.from_host(values, self._state.x.rows(0, len(values)))

    def logits(self, rows: Sequence[int], *, normed: bool = False) -> Tensor:
        """Queues the head for up to LOGIT_ROWS rows of the last batch. The result lasts until the next call."""
        assert len(rows) <= LOGIT_ROWS
        x, out = self._state.x.rows(rows[0], len(rows)), self._buffers["logits"].rows(0, len(rows))
        if list(rows) != list(range(rows[0], rows[0] + len(rows))):
            x = self._buffers["picked"].rows(0, len(rows))
            self.ops.copy_rows(self._state.x, self._indices.send_indices(rows), x, None)
        self.model.logits(self._state, x, out, normed=normed)
        return out

    def commit(self, sequence: CachedSequence, path: Sequence[int]) -> None:
        """Keeps these nodes of the sequence's tree, from its root down, and drops the rest."""
        if list(path) != list(range(len(path))):
            entries = [sequence.kv_slot(sequence.length + node) for node in range(max(path) + 1)]
            self.kv.move_entries([entries[node] for node in path], entries[: len(path)])
        if self.states and path:
            self.states.commit(sequence, path)
        self.pages.truncate(sequence, sequence.length + len(path))

    def _send(self, batch: Batch) -> Sequence[Rows]:
        """Its description, and its embeddings."""
        tokens = np.array(batch.tokens)
        if (largest := int(tokens.max())) >= self.model.dims.vocab_size:
            raise NtxError(
                f"Token {largest} has no embedding in {self.model.file.path}. Convert the model again."
            )
        if self.plan.placement.slots:
            self.weights.start_pass(len(tokens), self._idle.busy_bytes(batch))
        capacity, chunk_rows = self.plan.capacity, self.plan.chunk_rows
        chunks = upload_metadata(
            batch,
            self._description,
            self.ops,
            chunk_rows,
            capacity.pages_per_sequence,
            capacity.tree_nodes,
        )
        for rows in chunks:
            self._embed(tokens[rows.first :][: rows.size], rows.of(self._state.x))
        return chunks

    def _embed(self, tokens: Array, out: Tensor) -> None:
        blocks = self._embedded.device.rows(0, len(tokens))
        self._embedding.gather(
            tokens, self._embedded.host()[: blocks.nbytes].reshape(len(tokens), -1)
        )
        self._embedded.send(blocks.nbytes)
        self.ops.dequantize(blocks, out)

    def _layers(
        self,
        state: ForwardContext,
        batch: Batch,
        chunks: Sequence[Rows],
        advance: Callable[[float], None] | None,
    ) -> None:
        for index in self.kv.layers(batch):
            self.model.layer(index, state, chunks)
            if advance:  # waits for the layer before, so that the device always has work
                self.backend.compute.record(self._layer_done[index % 2])
                self._layer_done[1 - index % 2].sync()
                advance(1)
