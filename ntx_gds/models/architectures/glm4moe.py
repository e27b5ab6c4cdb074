"""GLM-4.5 to 4.7 have partial RoPE, a few dense layers, and then MoE layers with sigmoid gating."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_LAYERS, Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=True)
    n_dense_layers = metadata.count("leading_dense_block_count", MAX_LAYERS)
    rope = read_rope(metadata, dims.head_dim, partial=True)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope, qk_norm="attn_q_norm.weight" in tensors)
        is_dense = index < n_dense_layers
        ffn = FeedForward(tensors, dims) if is_dense else MoE(tensors, dims.n_embd, moe)
        return (
            Residual(tensors, "attn_norm", attention),
            Residual(tensors, "post_attention_norm", ffn),
        )

    return ModelSpec(dims, rope, build_layer, supports_mtp=True)
