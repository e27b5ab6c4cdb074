"""Llama 2 and 3, Mistral, SmolLM, and with experts Mixtral."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import Mixture, read_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_divisors, read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory


def draw(keys: Keys, outer: Inventory) -> Diagram:
    experts = read_experts(keys, "feed_forward_length") if keys.count("expert_count", 4096) else None
    dims = read_dims(keys, rope_halves=False)  # llama.cpp's converter permutes q and k, so that neighbours rotate
    is_scaled = outer.floats("rope_freqs.weight", dims.head_size // 2, optional=True)
    rope = read_rope(keys, dims.head_size, divisors=read_divisors(keys.file) if is_scaled else 1.0)

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        return Attention(have, dims), Mixture(have, dims.width, experts) if experts else FeedForward(have, dims)

    return Diagram(dims, rope, layer)
