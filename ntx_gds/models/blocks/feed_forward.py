"""The dense, gated feed-forward block."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.tensor_map import Inventory, linear


def gated_shapes(width: int, size: int) -> dict[str, tuple[int, int]]:
    return {"ffn_gate": (size, width), "ffn_up": (size, width), "ffn_down": (width, size)}


class FeedForward(Block):
    def __init__(self, have: Inventory, dims: Dims, norm: str = "ffn_norm") -> None:
        self._norm = f"{norm}.weight"
        tensors = have.floats(self._norm, dims.width)
        for name, shape in gated_shapes(dims.width, dims.ffn).items():
            tensors |= have.linear(name, *shape)
        self.unit = have.unit("ffn", tensors)

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        gate, up, down = linear(w, "ffn_gate"), linear(w, "ffn_up"), linear(w, "ffn_down")
        for rows in chunks:
            s.ops.feed_forward(rows.of(s.x), w[self._norm], gate, up, down)
