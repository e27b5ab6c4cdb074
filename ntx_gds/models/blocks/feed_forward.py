"""Implements the dense SwiGLU feed-forward block."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights, linear
from ntx_gds.models.tensor_map import TensorMap


class FeedForward(Block):
    """Computes x += ffn_down(silu(ffn_gate(h)) * ffn_up(h)), where h is the normed x."""

    matvec_groups = (("ffn_gate", "ffn_up"), ("ffn_down",))

    def __init__(self, tensors: TensorMap, dims: Dims, *, norm: str = "ffn_norm") -> None:
        self._norm_name = f"{norm}.weight"
        claimed = tensors.floats(self._norm_name, dims.n_embd)
        claimed |= tensors.linear("ffn_gate", dims.n_ff, dims.n_embd)
        claimed |= tensors.linear("ffn_up", dims.n_ff, dims.n_embd)
        claimed |= tensors.linear("ffn_down", dims.n_embd, dims.n_ff)
        self.unit = tensors.unit("ffn", claimed)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        norm = weights[self._norm_name]
        gate = linear(weights, "ffn_gate")
        up = linear(weights, "ffn_up")
        down = linear(weights, "ffn_down")
        for rows in chunks:
            ctx.ops.feed_forward(rows.of(ctx.x), norm, gate, up, down)
