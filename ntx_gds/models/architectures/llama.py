"""Llama 2 and 3, Mistral and SmolLM have attention and a dense FFN. Mixtral has a MoE instead."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_EXPERTS, Metadata
from ntx_gds.models.rope import read_freq_factors, read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    moe = None
    if metadata.count("expert_count", MAX_EXPERTS):
        moe = read_softmax_moe(metadata, n_ff_key="feed_forward_length")
    # llama.cpp's converter permutes q and k, so that RoPE rotates neighbouring values.
    dims = read_dims(metadata, rope_neox=False)
    llama3_scaling = model_tensors.floats("rope_freqs.weight", dims.head_dim // 2, optional=True)
    freq_factors = read_freq_factors(metadata.file) if llama3_scaling else 1.0
    rope = read_rope(metadata, dims.head_dim, freq_factors=freq_factors)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope)
        ffn = MoE(tensors, dims.n_embd, moe) if moe else FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer)
