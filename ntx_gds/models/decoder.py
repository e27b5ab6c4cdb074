"""All architectures share this decoder: token embeddings, a stack of layers, and an LM head."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from ntx_gds.backend.ops.core import KVType, Rows
from ntx_gds.backend.ops.gqa import GqaDims
from ntx_gds.backend.ops.mtp import MtpOps
from ntx_gds.backend.ops.rowwise import RowwiseOps
from ntx_gds.backend.ops.streams import StreamOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.models.architectures import ARCHITECTURES, DENSE_ONLY
from ntx_gds.models.blocks.base import Block, ForwardContext, linear
from ntx_gds.models.blocks.caches import CacheSpec
from ntx_gds.models.blocks.mtp import MTP_HEAD_NORM, MtpInput
from ntx_gds.models.blocks.post_norm import branch_outputs
from ntx_gds.models.blocks.scratch import f32_view, largest_scratch_dims
from ntx_gds.models.blocks.tables import TableSpec
from ntx_gds.models.metadata import (
    MAX_CONTEXT,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_LAYERS,
    Metadata,
    damaged,
)
from ntx_gds.models.spec import Layer, ModelSpec
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.unsupported_keys import check_unsupported_keys
from ntx_gds.models.whole_model import check_is_whole_model
from ntx_gds.weights.units import Unit

_Q8_0_BLOCK_VALUES = 32


class Decoder:
    """Describes a model and queues its ops. It is built from the header, and holds no weights.

    Args:
        skipped: The indices of layers to leave out. The remaining layers are renumbered.
        with_mtp: Also builds the file's first multi-token prediction (MTP) layer, which is
            otherwise never read.
        stores_mtp: The prefix cache on disk keeps that layer's KV too. Without this, its pages
            are the same whether the layer is built or not.

    Attributes:
        layers: The number of layers that a pass runs.
        residual_dim: The number of values in a row of the residual stream.
        layer_blocks: The blocks that a pass runs, in order.
        units: The layers' weights, in the order in which a pass uses them. They may be streamed.
        fixed: The units that are always resident, and may be used at any time.
        mtp: The blocks of the MTP layer, if it was built. `has_mtp` says whether it could be.
        stored_caches: Those of `caches` that the prefix cache keeps on disk.
        stored_units: The units whose weights went into those.
        caches: The paged caches that the blocks declare, each once, in the order of first use.
        ropes: The RoPEs that they declare, likewise.
        tables: The lookup tables that they declare, each with the first layer that needs it.
        recurrent_blocks: The modules that have a recurrent state, with its sizes.
        has_encoder: The file also has a vision or audio encoder, which is never read.
        expert_layers: The routed experts of each MoE block. They are not part of any unit.
    """

    def __init__(
        self,
        file: GGUFFile,
        kv_type: KVType = "f16",
        skipped: Collection[int] = (),
        *,
        with_mtp: bool = False,
        stores_mtp: bool = True,
    ) -> None:
        check_is_whole_model(file)
        metadata = Metadata(file)
        tensors = TensorMap(file, unclaimed=dict(file.tensors))
        spec = _build_spec(metadata, tensors)
        self.file = file
        self.architecture = metadata.architecture
        self.trained_context = metadata.size("context_length", MAX_CONTEXT)
        self.scales = spec.scales
        self._embedding_scale = spec.embedding_scale
        self._logit_soft_cap = spec.logit_soft_cap
        self._head_mixer = spec.head_mixer
        n_streams = spec.head_mixer.n_streams if spec.head_mixer else 1
        self.residual_dim = n_streams * spec.dims.n_embd
        _check_kv_type(kv_type, spec.dims.head_dim)

        tensors = replace(tensors, n_embd=spec.dims.n_embd, scaled=spec.scales)
        self.embedding, self.head = _claim_embedding_and_head(spec, tensors)
        block_count = metadata.size("block_count", MAX_LAYERS)
        n_layer = block_count - metadata.count("nextn_predict_layers", block_count - 1)
        self._layers: list[Layer] = []
        for index in range(n_layer):
            layer = spec.build_layer(tensors.layer(index), index)  # A skipped one is checked too.
            if index not in skipped:
                self._layers.append(layer)
        self._skipped = skipped
        self.has_mtp = (
            spec.supports_mtp
            and n_layer < block_count
            and "nextn.eh_proj.weight" in tensors.layer(n_layer)
        )
        self.mtp: Layer = ()
        if with_mtp and not self.has_mtp:
            raise NtxError(
                f"{file.path} has no multi-token-prediction layer for --draft mtp. "
                "Use a file that keeps it, or --draft lookup, a small model, or none."
            )
        if with_mtp:
            self.mtp = _build_mtp(spec, tensors, n_layer, self.residual_dim)
        for index in range(n_layer, block_count):
            tensors.layer(index).ignore_rest()
        self.has_encoder = tensors.ignore_encoders()
        tensors.check_all_claimed(metadata.architecture)

        self.layer_blocks = list(chain.from_iterable(self._layers))
        self.n_layer = len(self._layers)
        self.units = [block.unit for block in self.layer_blocks]
        self.fixed_units = [self.head] + [block.unit for block in self.mtp]

        blocks = self.layer_blocks + list(self.mtp)
        moe_blocks = [block.moe for block in blocks if block.moe]
        self.dims = replace(spec.dims, kv_type=kv_type, extras=_op_dims(blocks))
        self.scratch_dims = largest_scratch_dims(block.scratch_dims for block in blocks)
        self.caches = _caches_of(blocks)
        self.stored_caches = self.caches if stores_mtp else _caches_of(self.layer_blocks)
        self.stored_units = self.units + (self.fixed_units if stores_mtp else [self.head])
        self.tables = _first_layer_of_tables(self._layers)
        self.ropes = list(dict.fromkeys(rope for block in blocks for rope in block.ropes))
        self.kv_tags = spec.kv_tags + spec.rope.kv_tags
        self.recurrent_blocks = dict(item for block in blocks for item in block.states.items())
        self.expert_layers = [block.stack for block in moe_blocks]
        self.moe_config = moe_blocks[0].config if moe_blocks else None
        for gqa in self.dims.all_extras(GqaDims):
            _check_kv_type(kv_type, gqa.head_dim)
        if not self.caches:
            raise damaged(file, "no layer has attention")

    def with_optional_mtp(self) -> "Decoder":
        """Returns this model with its MTP layer, which changes nothing that is stored on disk."""
        return Decoder(self.file, self.dims.kv_type, self._skipped, with_mtp=True, stores_mtp=False)

    @property
    def fixed_bytes(self) -> int:
        return sum(unit.nbytes for unit in self.fixed_units)

    @property
    def state_bytes(self) -> int:
        """Returns the size of one sequence's float32 recurrent state, over all layers."""
        return sum(4 * dims.state_floats for dims in self.recurrent_blocks.values())

    def embed(self, ctx: ForwardContext, embeddings: Tensor, rows: Rows) -> None:
        """Queues the start of a chunk's residual stream, from its tokens' quantised embeddings."""
        x = rows.of(ctx.x)
        if self._head_mixer is None or x.shape == embeddings.shape:  # An MTP layer may have one.
            ctx.ops.dequantize(embeddings, x)
            if self._head_mixer is None:
                self._start_stream(ctx, rows)
            return
        values = rows.of(self._head_mixer.buffers(ctx).input)
        ctx.ops.dequantize(embeddings, values)
        ctx.ops_as(StreamOps).repeat_streams(values, x)

    def _start_stream(self, ctx: ForwardContext, rows: Rows) -> None:
        """Scales a chunk's embeddings, and zeroes the outputs that post-norms read."""
        outputs = [rows.of(output) for output in branch_outputs(ctx.scratch, self.dims.n_embd)]
        if outputs or self._embedding_scale != 1:
            ctx.ops_as(RowwiseOps).start_stream(rows.of(ctx.x), self._embedding_scale, outputs)

    def run_layer(self, index: int, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues one layer, which updates the residual stream `ctx.x`."""
        _run_blocks(self._layers[index], ctx, chunks)

    def logits(
        self, ctx: ForwardContext, x: Tensor, out: Tensor, *, after_mtp: bool = False
    ) -> None:
        """Queues the LM head, on rows of the last layer's output or else of the MTP layer's."""
        with ctx.weights.use(self.head) as weights:
            norm = weights.get("output_norm.weight")
            if after_mtp:
                x, norm = self._mtp_head_input(ctx, x, norm)
            elif self._head_mixer:
                x = self._head_mixer.mix(weights, ctx, x)
            ctx.ops.linear(x, linear(weights | ctx.scales, "output"), out, norm=norm)
        if self._logit_soft_cap:
            ctx.ops_as(RowwiseOps).soft_cap(out, self._logit_soft_cap)

    def mtp_context(self, ctx: ForwardContext) -> ForwardContext:
        """Returns the context with rows as wide as the MTP layer's, which may have one stream."""
        shape = (ctx.x.shape[0], self._mtp_input.hidden_dim)
        scratch = replace(ctx.scratch, mtp_hidden=f32_view(ctx.scratch.mtp_hidden, *shape))
        return ctx._replace(x=f32_view(ctx.x, *shape), scratch=scratch)

    def prepare_mtp_hidden(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Turns the last layer's output, in `scratch.mtp_hidden`, into the MTP layer's input.

        A layer that runs on all the streams takes them as they are.
        """
        if self._mtp_input.head_mixer:
            return
        out = self.mtp_context(ctx).scratch.mtp_hidden
        with ctx.weights.use(self.head) as weights:
            for rows in chunks:
                x = rows.of(ctx.scratch.mtp_hidden)
                if self._head_mixer:
                    x = self._head_mixer.mix(weights, ctx, x)
                ctx.ops_as(MtpOps).rms_norm(x, weights["output_norm.weight"], rows.of(out))

    def fill_mtp_caches(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues the MTP layer only as far as its attention, which is all that later rows need."""
        _run_blocks(self.mtp[:-1], ctx, chunks)

    def run_mtp(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues the MTP layer in an `mtp_context`. Its output is a hidden state for it again."""
        _run_blocks(self.mtp, ctx, chunks)
        if self._mtp_input.head_mixer:
            return
        with (
            ctx.weights.use(self.head) as head_weights,
            ctx.weights.use(self._mtp_input.unit) as mtp_weights,
        ):
            norm = mtp_weights.get(MTP_HEAD_NORM, head_weights["output_norm.weight"])
            for rows in chunks:
                x = rows.of(ctx.x)
                ctx.ops_as(MtpOps).rms_norm(x, norm, x)

    @property
    def _mtp_input(self) -> MtpInput:
        assert isinstance(self.mtp[0], MtpInput)
        return self.mtp[0]

    def _mtp_head_input(
        self, ctx: ForwardContext, x: Tensor, output_norm: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the LM head's input for the MTP layer's output, and the norm that it lacks."""
        mixer = self._mtp_input.head_mixer
        if mixer is None:
            return x, None
        with ctx.weights.use(self._mtp_input.unit) as weights:  # It is always resident.
            return mixer.mix(weights, ctx, x), weights.get(MTP_HEAD_NORM, output_norm)


def _build_spec(metadata: Metadata, tensors: TensorMap) -> ModelSpec:
    path = metadata.file.path
    name = metadata.architecture
    if name not in ARCHITECTURES:
        raise NtxError(
            f"{path} has the architecture {name[:80]!r}. Supported: {', '.join(ARCHITECTURES)}. "
            "Use a model of one of those."
        )
    if name in DENSE_ONLY and metadata.count("expert_count", MAX_EXPERTS):
        moe_names = ", ".join(other for other in ARCHITECTURES if other not in DENSE_ONLY)
        raise NtxError(
            f"{path} is a {name} with experts ({name}.expert_count). "
            f"Those are supported only in {moe_names}."
        )
    if "token_embd.weight" not in tensors:
        raise NtxError(
            f"{path} has no tensor token_embd.weight, so it cannot run. Use a whole model."
        )

    spec = ARCHITECTURES[name](metadata, tensors)
    check_unsupported_keys(metadata, spec)
    if not spec.dims.kv_lora_rank:  # Only MLA lets keys and values differ in size.
        head_dim = spec.dims.head_dim
        v_head_dim = metadata.size("attention.value_length", MAX_HEAD_DIM, default=head_dim)
        if v_head_dim != head_dim:
            raise metadata.unsupported(
                f"whose attention.value_length is {v_head_dim} where a key has {head_dim} values"
            )
    return spec


def _check_kv_type(kv_type: KVType, head_dim: int) -> None:
    if kv_type == "q8_0" and head_dim % _Q8_0_BLOCK_VALUES:
        raise NtxError(
            f"--kv-type q8_0 needs a head size that is a multiple of 32, not {head_dim}. Use f16."
        )


def _claim_embedding_and_head(spec: ModelSpec, tensors: TensorMap) -> tuple[Unit, Unit]:
    vocab_size = spec.dims.vocab_size
    n_embd = spec.dims.n_embd
    embedding = tensors.matrix("token_embd.weight", vocab_size, n_embd)
    if "output.weight" in tensors:
        head = tensors.linear("output", vocab_size, n_embd)
    else:  # The embeddings are tied.
        head = {"output.weight": embedding["token_embd.weight"]}
    mixer = spec.head_mixer
    if mixer:
        head |= mixer.claimed
    if not (mixer and mixer.norms_streams):
        head |= tensors.norm("output_norm")
    return tensors.unit("embedding", embedding), tensors.unit("head", head)


def _build_mtp(spec: ModelSpec, tensors: TensorMap, index: int, residual_dim: int) -> Layer:
    layer_tensors = tensors.layer(index)
    head_mixer = spec.build_mtp_mixer(layer_tensors) if spec.build_mtp_mixer else None
    mtp_input = MtpInput(layer_tensors, residual_dim, head_mixer)
    return mtp_input, *spec.build_layer(layer_tensors, index)


def _caches_of(blocks: Iterable[Block]) -> list[CacheSpec]:
    return list(dict.fromkeys(spec for block in blocks for spec in block.caches))


def _first_layer_of_tables(layers: Sequence[Layer]) -> dict[TableSpec, int]:
    first_layers: dict[TableSpec, int] = {}
    for index, layer in enumerate(layers):
        for block in layer:
            for table in block.tables:
                first_layers.setdefault(table, index)
    return first_layers


def _op_dims(blocks: Iterable[Block]) -> tuple[Hashable, ...]:
    """Returns the blocks' `op_dims`, each once."""
    # Named tuples of different types can be equal, so the type is part of the key.
    distinct = {(type(dims), dims): dims for block in blocks for dims in block.op_dims}
    return tuple(distinct.values())


def _run_blocks(blocks: Iterable[Block], ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
    for block in blocks:
        if block.unit in ctx.weights:  # A self-draft skips streamed units that have no copy.
            ctx.run_block(block, ctx, chunks)
