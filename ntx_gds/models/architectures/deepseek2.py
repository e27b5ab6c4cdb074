"""DeepSeek-V3 and R1, and Kimi K2: latent attention; dense layers first, then experts chosen within groups."""

import math
from dataclasses import replace

from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.mla import MLA, MlaHeads
from ntx_gds.models.blocks.moe import MoE, read_scored_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    if metadata.multiplier("attention.temperature_scale", 0):
        raise metadata.unsupported("with an attention temperature")
    suffix = (
        "_mla" if "attention.key_length_mla" in metadata else ""
    )  # newer files keep the plain keys for the cache
    key_size, value_size = (
        metadata.size(f"attention.{part}_length{suffix}", 1024) for part in ("key", "value")
    )
    rope, latent = (
        read_rope(metadata, key_size, partial=True),
        metadata.size("attention.kv_lora_rank", 4096),
    )
    dims = replace(
        read_dims(metadata, rope_neox=False),
        kv_heads=1,
        head_dim=latent + rope.size,
        kv_lora_rank=latent,
    )
    # Its YaRN sharpens whole scores, and leaves the rotated part as long as it was.
    mscale = metadata.multiplier("rope.scaling.yarn_log_multiplier", 0) * math.log(rope.yarn_factor)
    if metadata.multiplier("rope.scaling.factor") != 1 and not mscale:
        raise metadata.unsupported(
            "whose rope is scaled, but not by YaRN with a yarn_log_multiplier"
        )
    heads = MlaHeads(
        key_size,
        value_size,
        metadata.count("attention.q_lora_rank", 1 << 16),
        (1 + mscale) ** 2 / key_size**0.5,
    )
    dense_layers = metadata.count("leading_dense_block_count", 1024)
    experts = read_scored_experts(metadata, sigmoid=f"blk.{dense_layers}.exp_probs_b.bias" in outer)

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        attention = MLA(tensor_map, dims, heads)
        return attention, FeedForward(tensor_map, dims) if number < dense_layers else MoE(
            tensor_map, dims.n_embd, experts
        )

    return ModelSpec(dims, replace(rope, magnitude=1.0), layer, supports_mtp=True)
