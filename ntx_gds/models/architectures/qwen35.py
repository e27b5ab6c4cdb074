"""Qwen3.5 and 3.6: mostly Gated DeltaNet, with gated attention in every few layers."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.delta_net import GatedDeltaNet, read_delta_dims
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE, read_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

_NORM = "post_attention_norm"


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    experts = None
    if metadata.architecture == "qwen35moe":
        shared_size = metadata.size("expert_shared_feed_forward_length", 1 << 20)
        experts = read_experts(metadata)._replace(
            n_ff_shared=shared_size, has_shared_expert_gate=True
        )
    dims, delta = read_dims(metadata, rope_neox=True, dense=not experts), read_delta_dims(metadata)
    rope = read_rope(metadata, dims.head_dim, partial=True)  # its sections differ only for images

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        is_recurrent = "ssm_a" in tensor_map
        return (
            GatedDeltaNet(tensor_map, dims.n_embd, delta)
            if is_recurrent
            else Attention(tensor_map, dims, head_norms=True, gated=True),
            MoE(tensor_map, dims.n_embd, experts, _NORM)
            if experts
            else FeedForward(tensor_map, dims, _NORM),
        )

    return ModelSpec(dims, rope, layer, supports_mtp=True)
