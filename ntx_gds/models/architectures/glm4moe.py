"""GLM-4.5 to 4.7: partial rope; dense layers first, then experts chosen by sigmoid scores with a bias."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE, read_scored_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

_NORM = "post_attention_norm"


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    dims, experts = read_dims(metadata, rope_neox=True), read_scored_experts(metadata, sigmoid=True)
    dense_layers = metadata.count("leading_dense_block_count", 1024)

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        return (
            Attention(tensor_map, dims, head_norms="attn_q_norm.weight" in tensor_map),
            FeedForward(tensor_map, dims, _NORM)
            if number < dense_layers
            else MoE(tensor_map, dims.n_embd, experts, _NORM),
        )

    return ModelSpec(
        dims, read_rope(metadata, dims.head_dim, partial=True), layer, supports_mtp=True
    )
