"""The dense, gated feed-forward block."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.tensor_map import TensorMap, linear


def gated_shapes(n_embd: int, size: int) -> dict[str, tuple[int, int]]:
    return {"ffn_gate": (size, n_embd), "ffn_up": (size, n_embd), "ffn_down": (n_embd, size)}


class FeedForward(Block):
    def __init__(self, tensor_map: TensorMap, dims: Dims, norm: str = "ffn_norm") -> None:
        self._norm = f"{norm}.weight"
        tensors = tensor_map.floats(self._norm, dims.n_embd)
        for name, shape in gated_shapes(dims.n_embd, dims.n_ff).items():
            tensors |= tensor_map.linear(name, *shape)
        self.unit = tensor_map.unit("ffn", tensors)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        gate, up, down = (
            linear(weights, "ffn_gate"),
            linear(weights, "ffn_up"),
            linear(weights, "ffn_down"),
        )
        for rows in chunks:
            ctx.ops.feed_forward(rows.of(ctx.x), weights[self._norm], gate, up, down)
