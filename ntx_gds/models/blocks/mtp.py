"""Implements the first block of a multi-token prediction (MTP) layer."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.mtp import MtpDims, MtpOps
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights, linear
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.tensor_map import TensorMap

# Where the file has this norm, it replaces `output_norm` after the MTP layer.
MTP_HEAD_NORM = "nextn.shared_head_norm.weight"


class MtpInput(Block):
    """Computes x = eh_proj(concat(enorm(x), hnorm(hidden))). It replaces x, and does not add.

    `scratch.mtp_hidden` must hold the normed hidden states, and `ctx.x` the embedding of the
    token that follows each of them.
    """

    def __init__(self, tensors: TensorMap, n_embd: int) -> None:
        self._n_embd = n_embd
        self.op_dims = (MtpDims(2 * n_embd),)
        self.scratch_dims = ScratchDims(mtp_dim=n_embd)

        claimed = tensors.floats("nextn.enorm.weight", n_embd)
        claimed |= tensors.floats("nextn.hnorm.weight", n_embd)
        claimed |= tensors.linear("nextn.eh_proj", n_embd, 2 * n_embd)
        claimed |= tensors.floats(MTP_HEAD_NORM, n_embd, optional=True)
        self.claimed = claimed
        self.unit = tensors.unit("join", claimed)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        ops = ctx.ops_as(MtpOps)
        hidden_column = self._n_embd
        for rows in chunks:
            x = rows.of(ctx.x)
            hidden = rows.of(ctx.scratch.mtp_hidden)
            concat = f32_view(ctx.scratch.mtp_concat, rows.size, 2 * self._n_embd)
            ops.rms_norm(x, weights["nextn.enorm.weight"], concat)
            ops.rms_norm(hidden, weights["nextn.hnorm.weight"], concat, hidden_column)
            ctx.ops.linear(concat, linear(weights, "nextn.eh_proj"), out=x)
