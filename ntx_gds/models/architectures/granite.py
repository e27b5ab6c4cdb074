"""Granite is Llama with multipliers on embeddings, attention scores, residuals and logits."""

import math
from dataclasses import replace

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    moe = None
    if metadata.architecture == "granitemoe":
        moe = read_softmax_moe(metadata, n_ff_key="feed_forward_length")
    dims = read_dims(metadata, rope_neox=False)

    # The embeddings are not multiplied, so the whole residual stream is smaller by their scale.
    # Only RMS norms read the stream, and with a smaller epsilon they give the same result.
    embedding_scale = metadata.multiplier("embedding_scale")
    dims = replace(dims, eps=dims.eps / embedding_scale**2)
    residual_scale = metadata.multiplier("residual_scale") / embedding_scale
    attention_scale = metadata.multiplier("attention.scale", default=dims.head_dim**-0.5)
    scales = {
        "attn_q": attention_scale * math.sqrt(dims.head_dim),  # The op divides by that root.
        "attn_output": residual_scale,
        "ffn_down": residual_scale,
        "output": 1 / metadata.multiplier("logit_scale"),
    }
    rope = read_rope(metadata, dims.head_dim)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope)
        ffn = MoE(tensors, dims.n_embd, moe) if moe else FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer, scales)
