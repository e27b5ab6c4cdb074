"""Llama 2 and 3, Mistral, SmolLM, and with experts Mixtral."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE, read_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_divisors, read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    experts = (
        read_experts(metadata, "feed_forward_length")
        if metadata.count("expert_count", 4096)
        else None
    )
    dims = read_dims(
        metadata, rope_neox=False
    )  # llama.cpp's converter permutes q and k, so that neighbours rotate
    is_scaled = outer.floats("rope_freqs.weight", dims.head_dim // 2, optional=True)
    rope = read_rope(
        metadata, dims.head_dim, divisors=read_divisors(metadata.file) if is_scaled else 1.0
    )

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        return Attention(tensor_map, dims), MoE(
            tensor_map, dims.n_embd, experts
        ) if experts else FeedForward(tensor_map, dims)

    return ModelSpec(dims, rope, layer)
