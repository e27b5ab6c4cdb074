"""Qwen3-Next, 3.5 and 3.6 have Gated DeltaNet in most layers, and gated attention in every few."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Branch
from ntx_gds.models.blocks.delta_net import GatedDeltaNet, read_delta_net_dims
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_FF, Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    moe = None
    if metadata.architecture in ("qwen35moe", "qwen3next"):
        n_ff_shared = metadata.size("expert_shared_feed_forward_length", MAX_FF)
        moe = read_softmax_moe(metadata)
        moe = moe._replace(n_ff_shared=n_ff_shared, has_shared_expert_gate=True)
    dims = read_dims(metadata, rope_neox=True, has_dense_ffn=moe is None)
    delta_net_dims = read_delta_net_dims(metadata)
    if metadata.architecture == "qwen3next":  # Its files keep the makers' order of value heads.
        delta_net_dims = delta_net_dims._replace(by_key_head=True)
    # The sections of its multimodal RoPE differ only for images, so text needs plain RoPE.
    rope = read_rope(metadata, dims.head_dim, partial=True)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention: Branch
        if "ssm_a" in tensors:
            attention = GatedDeltaNet(tensors, dims.n_embd, delta_net_dims)
        else:
            attention = Attention(tensors, dims, rope, qk_norm=True, gated=True)
        ffn = MoE(tensors, dims.n_embd, moe) if moe else FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(
            tensors, "post_attention_norm", ffn
        )

    return ModelSpec(dims, rope, build_layer, supports_mtp=True)
