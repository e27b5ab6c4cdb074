"""Gemma 3 has a norm before and after each branch. Most of its layers have a sliding window."""

import math

from ntx_gds.backend.ops.activation import GEGLU
from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.post_norm import NormedBranch, PostNormResidual
from ntx_gds.models.metadata import MAX_LAYERS, Metadata
from ntx_gds.models.rope import read_rope, read_window_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.windows import read_windows

WINDOW_PERIOD = 6  # in a file that states no pattern
_LAYERS_OF_27B = 62


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True)
    n_layer = metadata.size("block_count", MAX_LAYERS)
    windows = read_windows(metadata, default_period=WINDOW_PERIOD)
    global_rope = read_rope(metadata, dims.head_dim)
    window_rope = read_window_rope(metadata, dims.head_dim)
    # No key has `query_pre_attn_scalar`, so llama.cpp too knows the 27B's by its number of layers.
    query_scalar = dims.n_embd / dims.n_head if n_layer == _LAYERS_OF_27B else dims.head_dim

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(
            tensors,
            dims,
            window_rope if windows[index] else global_rope,
            qk_norm=True,
            sliding_window=windows[index],
            scale=query_scalar**-0.5,
        )
        ffn = FeedForward(tensors, dims, GEGLU)
        return (
            PostNormResidual(tensors, NormedBranch("attn_norm", attention, "post_attention_norm")),
            PostNormResidual(tensors, NormedBranch("ffn_norm", ffn, "post_ffw_norm")),
        )

    return ModelSpec(
        dims,
        global_rope,
        build_layer,
        embedding_scale=math.sqrt(dims.n_embd),
        logit_soft_cap=metadata.multiplier("final_logit_softcapping", default=0.0),
    )
