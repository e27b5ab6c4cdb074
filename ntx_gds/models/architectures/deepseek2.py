"""DeepSeek-V3 and R1, and Kimi K2: latent attention; dense layers first, then experts chosen within groups."""

import math
from dataclasses import replace

from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.mla import Heads, LatentAttention
from ntx_gds.models.blocks.moe import Mixture, read_scored_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory


def draw(keys: Keys, outer: Inventory) -> Diagram:
    if keys.multiplier("attention.temperature_scale", 0):
        raise keys.unsupported("with an attention temperature")
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # newer files keep the plain keys for the cache
    key_size, value_size = (keys.size(f"attention.{part}_length{suffix}", 1024) for part in ("key", "value"))
    rope, latent = read_rope(keys, key_size, partial=True), keys.size("attention.kv_lora_rank", 4096)
    dims = replace(read_dims(keys, rope_halves=False), kv_heads=1, head_size=latent + rope.size, latent=latent)
    # Its YaRN sharpens whole scores, and leaves the rotated part as long as it was.
    sharpening = keys.multiplier("rope.scaling.yarn_log_multiplier", 0) * math.log(rope.yarn_factor)
    if keys.multiplier("rope.scaling.factor") != 1 and not sharpening:
        raise keys.unsupported("whose rope is scaled, but not by YaRN with a yarn_log_multiplier")
    heads = Heads(
        key_size, value_size, keys.count("attention.q_lora_rank", 1 << 16), (1 + sharpening) ** 2 / key_size**0.5
    )
    dense_layers = keys.count("leading_dense_block_count", 1024)
    experts = read_scored_experts(keys, sigmoid=f"blk.{dense_layers}.exp_probs_b.bias" in outer)

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        attention = LatentAttention(have, dims, heads)
        return attention, FeedForward(have, dims) if number < dense_layers else Mixture(have, dims.width, experts)

    return Diagram(dims, replace(rope, magnitude=1.0), layer, predicts=True)
