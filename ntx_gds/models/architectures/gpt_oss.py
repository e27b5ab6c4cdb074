"""gpt-oss: attention with sinks, by turns over a window and over everything; clamped experts with biases."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.moe import Mixture, read_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory


def draw(keys: Keys, outer: Inventory) -> Diagram:
    dims = read_dims(keys, rope_halves=True, dense=False)
    experts = read_experts(keys)._replace(biased=True, clamped=True)
    window, period = (
        keys.size("attention.sliding_window", 1 << 24),
        keys.size("attention.sliding_window_pattern", 1024, 2),
    )
    if keys.positive("rope.freq_base_swa", base := keys.positive("rope.freq_base", 10_000.0)) != base:
        raise keys.unsupported("with another rope for its windows")

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        attention = Attention(have, dims, sinks=True, window=window if (number + 1) % period else 0)
        return attention, Mixture(have, dims.width, experts, "post_attention_norm")

    return Diagram(dims, read_rope(keys, dims.head_size), layer)
