"""The model runner runs forward passes on a model that is laid out as its plan says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import TENSOR_ALIGNMENT, Arena, allocate
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import FEW_ROWS, LOGIT_ROWS, Rows
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import IOChoice
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.tree_commit import commit_copies
from ntx_gds.models.blocks.base import ForwardContext
from ntx_gds.models.blocks.scratch import f32_view
from ntx_gds.models.decoder import Decoder
from ntx_gds.models.mtp_layer import MtpLayer
from ntx_gds.planner.buffers import declare_buffers, declare_long_pass
from ntx_gds.planner.plan import Plan
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.core_share import CoreShare, may_use_cores, start_core_share
from ntx_gds.runner.execution_mode import (
    ExecutionMode,
    choose_eager_mode,
    choose_execution_mode,
    fits_graph,
)
from ntx_gds.runner.expert_prefetch import PrefetchTrial
from ntx_gds.runner.inputs import InputUploader
from ntx_gds.runner.kv_setup import make_kv_storage, make_page_pool
from ntx_gds.runner.loading import Loader
from ntx_gds.runner.moe_steps import MoeSteps
from ntx_gds.runner.pool import VramPool
from ntx_gds.runner.table_inputs import TableInputs
from ntx_gds.sizes import round_up
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.expert_pass import ExpertAccess
from ntx_gds.weights.self_draft import SelfDraftWeights, evictable_units
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.traffic import Traffic

# It takes the number of layers that are queued, and returns the sequences to drop from the rest.
AfterLayer = Callable[[int], Sequence[CachedSequence]]

_GATHERED_FLOATS = 4  # This is the shortest row that `copy_rows` can copy.


class ModelRunner:
    """Owns a model's weights, KV cache and buffers. The constructor blocks until it has loaded.

    Close it before its backend. After an error in a pass, it can only be closed.
    """

    def __init__(
        self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice, reporter: Reporter
    ) -> None:
        self.model = model
        self.backend = backend
        self.plan = plan
        self.ops = backend.make_ops(model.dims, min(plan.chunk_rows, FEW_ROWS))
        self.pool = VramPool(backend, plan)
        self.weights = WeightStore(
            backend, model.units, model.fixed_units, plan.placement, self.pool.memory, reporter
        )
        self._self_draft_weights = SelfDraftWeights(self.weights)

        buffers = allocate(
            backend,
            lambda arena: declare_buffers(
                arena, model, plan.capacity, plan.chunk_rows, plan.layout
            ),
        )
        self._buffers = buffers
        self.cores: CoreShare | None = None
        if may_use_cores(backend, plan):
            self.cores = start_core_share(model, backend, self.ops, self.weights, buffers, reporter)
        if self.cores:
            self.ops = self.cores.ops
            backend.cleanup.callback(self.cores.workers.close)  # The constructor may yet fail.
        self._inputs = InputUploader(model, backend, plan, self.ops, buffers)
        self._index_staging = Staging(backend, buffers.indices)
        self._upload_scales()

        self.pages = make_page_pool(model, plan.capacity)
        self.kv = make_kv_storage(
            model,
            backend,
            plan,
            ops=self.ops,
            pool=self.pool,
            buffers=buffers,
            indices=self._index_staging,
            reporter=reporter,
        )
        self.states = self.kv.states
        self._experts = self._make_expert_cache(reporter)
        if self._experts:
            assert buffers.expert_cache
            self._moe_steps = MoeSteps(model, buffers.expert_cache.guessed_ids)
            expert_bytes = model.expert_layers[0].expert_bytes
            self._prefetch_trial = PrefetchTrial(backend, self._experts.top_k, expert_bytes)
        self._layer_done = (backend.event(), backend.event())
        self._short_pass_ctx = ForwardContext(
            ops=self.ops,
            weights=self.weights,
            experts=None,
            x=buffers.short_pass.x,
            ropes=model.ropes,
            scratch=buffers.short_pass.block_scratch,
            scales=buffers.scales,
            caches=self.kv,
            recurrent_states=buffers.recurrent,
            table_rows=buffers.table_rows,
        )
        self._ctx = self._short_pass_ctx  # This is the latest pass's.

        with ExitStack() as cleanup:
            self._tables = TableInputs(model, backend, buffers.table_rows, cleanup)
            loader = Loader(model, backend, plan, self.pool, reporter, cleanup)
            self.loaded = loader.load(self.weights, self._experts, io)
            self._start_streaming(reporter)
            if self._experts:
                self._experts.start_background_fill()
            if self.cores:
                cleanup.callback(self.cores.workers.close)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        with self._cleanup:
            self.backend.sync()

    def draft_for(self, target: "ModelRunner") -> None:
        """Makes this draft model keep its KV in the target's pages. Call it before any pass."""
        self._short_pass_ctx = self._short_pass_ctx._replace(caches=target.kv)

    def forward(
        self,
        batch: Batch,
        after_layer: AfterLayer | None = None,
        *,
        self_draft: bool = False,
        eager: bool = False,
    ) -> None:
        """Queues all layers for the batch. Call `logits` for the result.

        It blocks only where the host must wait: for a router's result, or for the disk. If kernels
        may have the disk read, that is until the pass has run.

        Args:
            after_layer: Unless the pass is one CUDA graph, the host stays within a layer of the
                device, and calls this after queuing each. The sequences that it returns leave the
                batch, and their new KV and states are rubbish. The later rows move up.
            self_draft: Uses only the weights in VRAM. The logits and the KV slots that the pass
                writes are then good for drafting alone.
            eager: The pass is never one CUDA graph, so that `after_layer` is sure to be called.
        """
        self._tables.start(batch)  # Its reads come first, so that all other work overlaps them.
        with self._experts_in_use():
            self._make_room(len(batch.tokens))
            mode = choose_execution_mode(
                self.plan,
                batch,
                self._experts,
                trial_guesses=self._prefetch_trial.guesses_per_row if self._experts else 0,
                streams_units=self.weights.is_streaming,
                self_draft=self_draft,
                eager=eager,
            )
            self._run_pass(batch, mode, after_layer, self_draft=self_draft)

    def prefill(self, sequence: CachedSequence, tokens: Sequence[int]) -> Iterator[range]:
        """Appends tokens to a lone sequence, in as many passes as the token budget needs.

        After it has queued each pass, it yields the indices of the tokens that are its rows.
        """
        sequence.note_tokens(tokens)  # A pass may read ahead for the next.
        start = 0
        while start < len(tokens):
            stop = start + self.plan.capacity.next_pass_rows(len(tokens) - start)
            self.pages.slide_windows(sequence)
            batch = Batch()
            batch.append(self.pages, sequence, tokens[start:stop])
            self.forward(batch)
            yield range(start, stop)
            start = stop

    def forward_mtp(
        self, batch: Batch, hidden: Sequence[int] | Array, *, only_kv: bool = False
    ) -> None:
        """Queues the multi-token prediction (MTP) layer, whose output replaces the residual stream.

        `hidden` gives each token's hidden state. It is either a list of rows of the last pass, or
        an array of earlier results of this layer. With `only_kv`, there is no output.
        """
        if isinstance(hidden, np.ndarray):
            self._make_room(len(hidden))
            self._ctx = self._mtp.context(self._ctx)
            self.backend.from_host(hidden, self._ctx.scratch.mtp_hidden.rows(0, len(hidden)))
            chunks = self._upload_inputs(batch)
        else:
            pass_ctx = self._ctx
            # The embeddings will overwrite these rows.
            self._copy_residual_rows(hidden, pass_ctx.scratch.mtp_hidden)
            self._ctx = self._mtp.context(pass_ctx)
            chunks = self._upload_inputs(batch)
            self._mtp.prepare_hidden(pass_ctx, chunks)
        if only_kv:
            self._fill_mtp_caches(batch, chunks)
            return
        with self._experts_in_use():
            mode = choose_eager_mode(batch, self._experts)
            with (
                self._expert_pass(self._ctx, mode, len(batch.tokens), num_layers=1) as ctx,
                self._kv_pass(batch),
            ):
                self._mtp.run(ctx, chunks)

    def residual(self, rows: int, first: int = 0) -> Array:
        """Returns so many rows of the residual stream, after the layers queued so far. Blocks."""
        return self.backend.to_host(self._ctx.x.rows(first, rows))

    def set_mtp_output(self, values: Array) -> None:
        """Puts back up to FEW_ROWS earlier results of the MTP layer, as the first rows. Blocks."""
        self._ctx = self._mtp.context(self._short_pass_ctx)
        self.backend.from_host(values, self._ctx.x.rows(0, len(values)))

    def logits(self, rows: Sequence[int], *, after_mtp: bool = False) -> Tensor:
        """Queues the LM head for up to LOGIT_ROWS rows of the last batch.

        Call it before any KV page is loaded or copied, as that may overwrite a long pass's rows.
        The result lasts until the next call. With `after_mtp`, the rows are the MTP layer's.
        """
        num_rows = len(rows)
        assert num_rows <= LOGIT_ROWS
        first = rows[0]
        if list(rows) == list(range(first, first + num_rows)):
            x = self._ctx.x.rows(first, num_rows)
        else:
            x = f32_view(self._buffers.head_input, num_rows, self._ctx.x.shape[1])
            self.ops.copy_rows(self._ctx.x, self._index_staging.send_indices(rows), x, None)
        out = self._buffers.logits.rows(0, num_rows)
        if after_mtp:
            self._mtp.logits(self._short_pass_ctx, x, out)
        else:
            self.model.logits(self._short_pass_ctx, x, out)
        return out

    def pick_logits(self, logits: Tensor, tokens: Sequence[int]) -> Array:
        """Returns one token's logit from each row of what `logits` has returned. Blocks.

        `copy_rows` gathers the 16 bytes around each, so that no whole row crosses to the host.
        """
        num_rows, vocab_size = logits.shape
        rows = np.arange(num_rows)
        groups, offsets = np.divmod(rows * vocab_size + np.array(tokens), _GATHERED_FLOATS)
        num_groups = LOGIT_ROWS * vocab_size // _GATHERED_FLOATS
        source = logits.view(0, (num_groups, _GATHERED_FLOATS), Type.F32)
        out = self._buffers.head_input.view(0, (num_rows, _GATHERED_FLOATS), Type.F32)
        self.ops.copy_rows(source, self._index_staging.send_indices(groups.tolist()), out, None)
        picked: Array = self.backend.to_host(out)[rows, offsets]
        return picked

    def commit(self, sequence: CachedSequence, path: Sequence[int]) -> None:
        """Keeps a path of the sequence's tree, given from the root down, and drops the rest."""
        copies = commit_copies(self.kv.layout, sequence, path)
        if copies:
            self.kv.copy_entries(copies)
        if self.states and path:
            self.states.commit(sequence, path)
        sequence.note_tokens([sequence.node_tokens[node] for node in path])
        self.pages.truncate(sequence, sequence.length + len(path))

    @property
    def _mtp(self) -> MtpLayer:
        assert self.model.mtp
        return self.model.mtp

    def _fill_mtp_caches(self, batch: Batch, chunks: Sequence[Rows]) -> None:
        def queue_blocks() -> None:
            with self._kv_pass(batch):
                self._mtp.fill_caches(self._ctx, chunks)

        # Even a few rows may follow a long pass. They then use its scratch, whose address moves.
        has_fixed_scratch = self._ctx.x.address == self._short_pass_ctx.x.address
        if has_fixed_scratch and fits_graph(self.plan, batch):
            self.backend.run_graph(("mtp", chunks), queue_blocks)
        else:
            queue_blocks()

    def _make_room(self, num_rows: int) -> None:
        """Sets the pool's floor for a pass, and gives a long pass its scratch just above the KV."""
        kv_bytes = self.kv.pool_bytes(self.pages.top)
        self._ctx = self._short_pass_ctx
        if num_rows <= FEW_ROWS:
            self.pool.fit(kv_bytes)
            return

        chunk_rows = self.plan.chunk_rows
        scratch_start = round_up(kv_bytes, TENSOR_ALIGNMENT)
        arena = Arena(self.pool.memory.address + scratch_start)
        buffers, workspace = declare_long_pass(
            arena, self.backend, self.model, num_rows, chunk_rows
        )
        self.pool.fit(scratch_start + arena.nbytes)
        ops = self.ops.with_workspace(workspace, chunk_rows)
        self._ctx = self._ctx._replace(ops=ops, x=buffers.x, scratch=buffers.block_scratch)

    def _cores_for(
        self, mode: ExecutionMode, num_rows: int, *, self_draft: bool
    ) -> CoreShare | None:
        """Returns the cores if they take part in this pass. Trees and prompts stay on the GPU."""
        if self.cores is None:
            return None
        shares_rows = num_rows == 1 and self.weights.streams_from_ram and not self_draft
        shares_experts = mode.expert_access is ExpertAccess.DEVICE_FETCH
        takes_part = self.cores.start_pass(num_rows, may_share=shares_rows or shares_experts)
        return self.cores if takes_part else None

    def _run_pass(
        self, batch: Batch, mode: ExecutionMode, after_layer: AfterLayer | None, *, self_draft: bool
    ) -> None:
        num_rows = len(batch.tokens)
        cores = self._cores_for(mode, num_rows, self_draft=self_draft)
        self.weights.start_pass(num_rows, cores.splitter if cores and num_rows == 1 else None)
        chunks = self._upload_inputs(batch)

        ctx = self._ctx
        if self_draft:
            ctx = ctx._replace(weights=self._self_draft_weights)
        if self.states and batch.snapshots:
            ctx = ctx._replace(after_chunk=self.states.snapshot_hook(batch.snapshots))

        num_moe_layers = len(self.model.expert_layers)
        with (
            self._expert_pass(ctx, mode, num_rows, num_moe_layers, uses_cores=bool(cores)) as ctx,
            cores.sharing() if cores else nullcontext(),
        ):
            if mode.is_graph:
                # Which weights a self-draft uses depends on the floor.
                draft_units = self.weights.units_in_place if self_draft else None
                key = (chunks, mode, draft_units, bool(cores))
                self._tables.send(self.model.n_layer)
                self.backend.run_graph(key, lambda: self._run_layers(ctx, batch, chunks, None))
            else:
                self._run_layers(ctx, batch, chunks, after_layer)

    def _experts_in_use(self) -> AbstractContextManager[None]:
        return self._experts.in_use() if self._experts else nullcontext()

    @contextmanager
    def _expert_pass(
        self,
        ctx: ForwardContext,
        mode: ExecutionMode,
        num_rows: int,
        num_layers: int,
        *,
        uses_cores: bool = False,
    ) -> Iterator[ForwardContext]:
        """Tells any expert cache of a pass. Yields the context in which to queue its blocks."""
        if self._experts is None:
            yield ctx
            return
        with ExitStack() as stack:
            if mode.is_prefetch_trial:
                stack.enter_context(self._prefetch_trial.timing(num_rows, self.weights.traffic))
            experts = stack.enter_context(
                self._experts.one_pass(
                    mode.expert_access, num_rows, num_layers, uses_cores=uses_cores
                )
            )
            run_block = partial(self._moe_steps.run_block, mode)
            yield ctx._replace(experts=experts, run_block=run_block)

    def _kv_pass(self, batch: Batch) -> AbstractContextManager[None]:
        return self.kv.one_pass(self.pages.top, batch.slot_mapping, batch.pages())

    def _upload_inputs(self, batch: Batch) -> Sequence[Rows]:
        return self._inputs.upload(batch, self.loaded.embedding, self._ctx)

    def _run_layers(
        self,
        ctx: ForwardContext,
        batch: Batch,
        chunks: Sequence[Rows],
        after_layer: AfterLayer | None,
    ) -> None:
        with self._kv_pass(batch):
            for index in range(self.model.n_layer):
                self._tables.send(index)
                self.model.run_layer(index, ctx, chunks)
                if after_layer is None:
                    continue
                # Wait for the layer before this one, so that the device always has work.
                self.backend.compute.record(self._layer_done[index % 2])
                self._layer_done[(index - 1) % 2].sync()
                dropped = after_layer(index + 1)
                for sequence in dropped:
                    self._close_gap(batch.remove(sequence), num_rows=len(batch.tokens))
                if not batch.tokens:
                    return
                if dropped:
                    chunks = self._inputs.upload_metadata(batch)
                    self._tables.start(batch, first_layer=index + 1)

    def _close_gap(self, gap: range, num_rows: int) -> None:
        """Moves later rows up into the gap that a sequence has left. `num_rows` rows remain."""
        carried = [self._ctx.x, *self._ctx.scratch.carried]
        # No copy is longer than the gap, since its source and target must not overlap.
        for first in range(gap.start, num_rows, len(gap)):
            size = min(len(gap), num_rows - first)
            for tensor in carried:
                source = tensor.rows(first + len(gap), size)
                self.backend.compute.copy(source, tensor.rows(first, size))

    def _copy_residual_rows(self, rows: Sequence[int], out: Tensor) -> None:
        """Gathers rows of the residual stream, with one copy for each run of consecutive rows."""
        run_start = 0
        for index, row in enumerate(rows):
            is_last = index + 1 == len(rows)
            if is_last or rows[index + 1] != row + 1:
                run_length = index + 1 - run_start
                source = self._ctx.x.rows(rows[run_start], run_length)
                self.backend.compute.copy(source, out.rows(run_start, run_length))
                run_start = index + 1

    def _upload_scales(self) -> None:
        for name, value in self.model.scales.items():
            scale = self._buffers.scales[f"{name}.scale"]
            self.backend.from_host(np.array([value], np.float32), scale)

    def _make_expert_cache(self, reporter: Reporter) -> ExpertCache | None:
        if self.model.moe_config is None:
            return None
        assert self._buffers.expert_cache
        return ExpertCache(
            self.backend,
            self.ops,
            stacks=self.model.expert_layers,
            top_k=self.model.moe_config.router.top_k,
            placement=self.plan.experts,
            vram=self.pool.memory,
            buffers=self._buffers.expert_cache,
            traffic=self.weights.traffic,
            reporter=reporter,
            max_rows=self.plan.capacity.rows,
            workers=self.cores.workers if self.cores else None,
        )

    def _start_streaming(self, reporter: Reporter) -> None:
        """Starts the rings, and makes a self-draft's 4-bit copies if the plan has them."""
        self.weights.start_pass(num_rows=1)
        if self.plan.placement.self_draft_bytes:
            units = evictable_units(self.model.units, self.plan.placement, self.plan.max_floor)
            self._self_draft_weights.make_copies(self.backend, self.ops, units, reporter)
            self.weights.traffic = Traffic()  # Making the copies does not count as a pass.
