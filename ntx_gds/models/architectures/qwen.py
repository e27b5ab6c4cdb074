"""Qwen2, and Qwen3, which norms its heads and may have experts."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import Mixture, read_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory


def draw(keys: Keys, outer: Inventory) -> Diagram:
    experts = read_experts(keys) if keys.architecture == "qwen3moe" else None
    dims = read_dims(keys, rope_halves=True, dense=not experts)

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        attention = Attention(have, dims, head_norms=keys.architecture != "qwen2")
        return attention, Mixture(have, dims.width, experts) if experts else FeedForward(have, dims)

    return Diagram(dims, read_rope(keys, dims.head_size), layer)
