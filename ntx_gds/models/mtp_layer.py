"""Joins a multi-token prediction (MTP) layer to the model's last layer and to its LM head.

The layer takes a *hidden state* and the next token. Its output is a hidden state again, so it can
draft several tokens in a row. The two kinds of layer differ in what a hidden state is.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.rowwise import RowwiseOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.models.blocks.base import ForwardContext, run_blocks
from ntx_gds.models.blocks.lm_head import OUTPUT_NORM, LmHead
from ntx_gds.models.blocks.mtp import MTP_HEAD_NORM, MtpInput
from ntx_gds.models.blocks.scratch import f32_view
from ntx_gds.models.blocks.streams.base import StreamMixer
from ntx_gds.models.spec import Layer, ModelSpec
from ntx_gds.models.tensor_map import TensorMap

# Some files repeat the model's embeddings and LM head in the layer. The model's own are used.
_COPIED_MATRICES = ("nextn.embed_tokens.", "nextn.shared_head_head.")


class MtpLayer(ABC):
    """Queues an MTP layer. Its `blocks` are an `MtpInput`, and then those of an ordinary layer."""

    def __init__(self, mtp_input: MtpInput, layer: Layer, head: LmHead) -> None:
        self._input = mtp_input
        self._head = head
        self.blocks: Layer = (mtp_input, *layer)

    def context(self, ctx: ForwardContext) -> ForwardContext:
        """Returns the context in which the layer runs, whose rows are as wide as a hidden state."""
        shape = (ctx.x.shape[0], self._input.hidden_dim)
        scratch = replace(ctx.scratch, mtp_hidden=f32_view(ctx.scratch.mtp_hidden, *shape))
        return ctx._replace(x=f32_view(ctx.x, *shape), scratch=scratch)

    def fill_caches(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues the layer only as far as its attention, which is all that later rows need."""
        run_blocks(self.blocks[:-1], ctx, chunks)

    def run(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues the whole layer, which leaves its hidden states in `ctx.x`."""
        run_blocks(self.blocks, ctx, chunks)

    @abstractmethod
    def prepare_hidden(self, model_ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Turns the last layer's output, in `scratch.mtp_hidden`, into hidden states in place."""

    @abstractmethod
    def logits(self, ctx: ForwardContext, hidden: Tensor, out: Tensor) -> None:
        """Queues the LM head on hidden states that the layer has made."""


class SingleStreamMtp(MtpLayer):
    """A hidden state is what the LM head multiplies: one stream, after the last norm."""

    def run(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        super().run(ctx, chunks)
        with (
            ctx.weights.use(self._head.unit) as head_weights,
            ctx.weights.use(self._input.unit) as weights,
        ):
            norm = weights.get(MTP_HEAD_NORM, head_weights[OUTPUT_NORM])
            for rows in chunks:
                x = rows.of(ctx.x)
                ctx.ops_as(RowwiseOps).rms_norm(x, norm, x)

    def prepare_hidden(self, model_ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        ops = model_ctx.ops_as(RowwiseOps)
        hidden = self.context(model_ctx).scratch.mtp_hidden
        with model_ctx.weights.use(self._head.unit) as weights:
            for rows in chunks:
                x = self._head.mix(weights, model_ctx, rows.of(model_ctx.scratch.mtp_hidden))
                ops.rms_norm(x, weights[OUTPUT_NORM], rows.of(hidden))

    def logits(self, ctx: ForwardContext, hidden: Tensor, out: Tensor) -> None:
        with ctx.weights.use(self._head.unit) as weights:
            self._head.project(weights, ctx, hidden, None, out)


class MultiStreamMtp(MtpLayer):
    """A hidden state is all the residual's streams as they are. `mixer` mixes them for the head."""

    def __init__(self, mtp_input: MtpInput, layer: Layer, head: LmHead, mixer: StreamMixer) -> None:
        super().__init__(mtp_input, layer, head)
        self._mixer = mixer

    def prepare_hidden(self, model_ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues nothing, since the last layer's output is a hidden state already."""

    def logits(self, ctx: ForwardContext, hidden: Tensor, out: Tensor) -> None:
        with (
            ctx.weights.use(self._head.unit) as head_weights,
            ctx.weights.use(self._input.unit) as weights,
        ):
            x = self._mixer.mix(weights, ctx, hidden)
            norm = weights.get(MTP_HEAD_NORM, head_weights.get(OUTPUT_NORM))
            self._head.project(head_weights, ctx, x, norm, out)


def build_mtp_layer(spec: ModelSpec, tensors: TensorMap, index: int, head: LmHead) -> MtpLayer:
    """Builds the MTP layer from its own tensors, and its index among all the file's layers."""
    mixer = spec.build_mtp_mixer(tensors) if spec.build_mtp_mixer else None
    mtp_input = MtpInput(tensors, spec.residual_dim, mixer)
    layer = spec.build_layer(tensors, index)
    _check_all_claimed(tensors)
    if mixer:
        return MultiStreamMtp(mtp_input, layer, head, mixer)
    return SingleStreamMtp(mtp_input, layer, head)


def _check_all_claimed(tensors: TensorMap) -> None:
    """Raises NtxError if the layer has an unknown tensor. The model can still run without it."""
    for name in _COPIED_MATRICES:
        tensors.ignore_rest(name)
    for name in tensors.unclaimed:
        if name.startswith(tensors.prefix):
            raise NtxError(
                f"{tensors.file.tensors[name].path} has a tensor that its multi-token-prediction "
                f"layer does not know: {name}. Use another file, or --draft lookup, a small model, "
                "or none."
            )
