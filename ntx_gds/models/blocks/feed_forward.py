"""Implements the dense, gated feed-forward network."""

from collections.abc import Sequence

from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.tensor_map import TensorMap


class FeedForward(Branch):
    """Computes ffn_down(activation(ffn_gate(h), ffn_up(h))) of its input h."""

    unit_name = "ffn"
    matvec_groups = (("ffn_gate", "ffn_up"), ("ffn_down",))

    def __init__(self, tensors: TensorMap, dims: Dims, activation: Activation = SWIGLU) -> None:
        self._activation = activation
        self.op_dims = (activation,)
        claimed = tensors.linear("ffn_gate", dims.n_ff, dims.n_embd)
        claimed |= tensors.linear("ffn_up", dims.n_ff, dims.n_embd)
        claimed |= tensors.linear("ffn_down", dims.n_embd, dims.n_ff)
        self.claimed = claimed

    def run(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        gate = linear(weights, "ffn_gate")
        up = linear(weights, "ffn_up")
        down = linear(weights, "ffn_down")
        for rows in chunks:
            ctx.ops.feed_forward(
                rows.of(io.x), io.norm, gate, up, down, rows.of(io.out), self._activation
            )
