"""Qwen3.5 and 3.6: mostly Gated DeltaNet, with gated attention in every few layers."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.delta_net import GatedDeltaNet, read_delta_dims
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import Mixture, read_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory

_NORM = "post_attention_norm"


def draw(keys: Keys, outer: Inventory) -> Diagram:
    experts = None
    if keys.architecture == "qwen35moe":
        shared_size = keys.size("expert_shared_feed_forward_length", 1 << 20)
        experts = read_experts(keys)._replace(shared_size=shared_size, valve=True)
    dims, delta = read_dims(keys, rope_halves=True, dense=not experts), read_delta_dims(keys)
    rope = read_rope(keys, dims.head_size, partial=True)  # its sections differ only for images

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        is_recurrent = "ssm_a" in have
        return (
            GatedDeltaNet(have, dims.width, delta)
            if is_recurrent
            else Attention(have, dims, head_norms=True, gated=True),
            Mixture(have, dims.width, experts, _NORM) if experts else FeedForward(have, dims, _NORM),
        )

    return Diagram(dims, rope, layer, predicts=True)
