"""GLM-4.5 to 4.7: partial rope; dense layers first, then experts chosen by sigmoid scores with a bias."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import Mixture, read_scored_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory

_NORM = "post_attention_norm"


def draw(keys: Keys, outer: Inventory) -> Diagram:
    dims, experts = read_dims(keys, rope_halves=True), read_scored_experts(keys, sigmoid=True)
    dense_layers = keys.count("leading_dense_block_count", 1024)

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        return (
            Attention(have, dims, head_norms="attn_q_norm.weight" in have),
            FeedForward(have, dims, _NORM) if number < dense_layers else Mixture(have, dims.width, experts, _NORM),
        )

    return Diagram(dims, read_rope(keys, dims.head_size, partial=True), layer, predicts=True)
