"""MiniMax-M2 norms q and k over all heads together, and has partial RoPE. Every FFN is a MoE."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True, has_dense_ffn=False)
    rope = read_rope(metadata, dims.head_dim, partial=True)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=True)
    # The selected experts' weights always add up to 1, though the file does not say so.
    moe = moe._replace(router=moe.router._replace(renormalize=True))

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope, qk_norm=True, norm_spans_heads=True)
        ffn = MoE(tensors, dims.n_embd, moe)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer)
