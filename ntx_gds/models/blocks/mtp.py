"""Implements the first block of a multi-token prediction (MTP) layer."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.projections import ProjectionDims
from ntx_gds.backend.ops.rowwise import RowwiseOps
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights, linear
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.blocks.streams.base import StreamMixer
from ntx_gds.models.tensor_map import TensorMap

# Where the file has this norm, it replaces `output_norm` after the MTP layer.
MTP_HEAD_NORM = "nextn.shared_head_norm.weight"


class MtpInput(Block):
    """Computes x = eh_proj(concat(enorm(x), hnorm(hidden))). It replaces x, and does not add.

    `scratch.mtp_hidden` must hold the hidden states, and `ctx.x` the embedding of the token that
    follows each of them. Its unit also has the tensors that come between the layer and the LM head.

    Args:
        head_mixer: It mixes the layer's output, if the layer runs on all the residual's streams.

    Attributes:
        hidden_dim: The number of values in a hidden state, and in a row of the layer's residual.
    """

    def __init__(
        self, tensors: TensorMap, residual_dim: int, head_mixer: StreamMixer | None
    ) -> None:
        n_embd = tensors.n_embd
        self._n_embd = n_embd
        self._n_streams = head_mixer.n_streams if head_mixer else 1
        self.hidden_dim = self._n_streams * n_embd
        self.op_dims = (ProjectionDims(2 * n_embd, n_embd),)
        self.scratch_dims = ScratchDims(mtp_dim=residual_dim)

        claimed = tensors.norm("nextn.enorm")
        claimed |= tensors.linear("nextn.eh_proj", n_embd, 2 * n_embd)
        if head_mixer and head_mixer.norms_streams:  # Such a model has norm weights per stream.
            claimed |= tensors.flat_floats("nextn.hnorm.weight", self.hidden_dim)
        else:
            claimed |= tensors.norm("nextn.hnorm")
            claimed |= tensors.floats(MTP_HEAD_NORM, n_embd, optional=True)
        self.claimed = claimed
        if head_mixer:
            self.include(head_mixer)
        self.unit = tensors.unit("join", self.claimed)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        ops = ctx.ops_as(RowwiseOps)
        n_embd = self._n_embd
        eh_proj = linear(weights, "nextn.eh_proj")
        for rows in chunks:
            # Each stream is projected by itself, so here it counts as a row.
            stream_rows = rows.size * self._n_streams
            x = f32_view(rows.of(ctx.x), stream_rows, n_embd)
            hidden = f32_view(rows.of(ctx.scratch.mtp_hidden), stream_rows, n_embd)
            concat = f32_view(ctx.scratch.mtp_concat, stream_rows, 2 * n_embd)
            ops.rms_norm(x, weights["nextn.enorm.weight"], concat)
            ops.rms_norm(hidden, weights["nextn.hnorm.weight"], concat, column=n_embd)
            for first in range(0, stream_rows, rows.size):  # An op takes a chunk's worth of rows.
                ctx.ops.linear(concat.rows(first, rows.size), eh_proj, x.rows(first, rows.size))
