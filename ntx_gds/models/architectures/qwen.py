"""Qwen2, and Qwen3, which norms its heads and may have experts."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE, read_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    experts = read_experts(metadata) if metadata.architecture == "qwen3moe" else None
    dims = read_dims(metadata, rope_neox=True, dense=not experts)

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        attention = Attention(tensor_map, dims, head_norms=metadata.architecture != "qwen2")
        return attention, MoE(tensor_map, dims.n_embd, experts) if experts else FeedForward(
            tensor_map, dims
        )

    return ModelSpec(dims, read_rope(metadata, dims.head_dim), layer)
