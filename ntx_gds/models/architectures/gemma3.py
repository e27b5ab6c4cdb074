"""Gemma 3 has a norm before and after each branch. Most of its layers have a sliding window."""

import math

from ntx_gds.backend.ops.activation import GEGLU
from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.post_norm import NormedBranch, PostNormResidual
from ntx_gds.models.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata
from ntx_gds.models.rope import read_rope, read_window_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

_PATTERN_KEY = "attention.sliding_window_pattern"
_DEFAULT_PERIOD = 6
_LAYERS_OF_27B = 62


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True)
    n_layer = metadata.size("block_count", MAX_LAYERS)
    windows = read_windows(metadata, n_layer)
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


def read_windows(metadata: Metadata, n_layer: int) -> list[int]:
    """Returns each layer's sliding window, which is 0 where attention is global.

    The file's pattern either marks each layer that has a window, or is a period whose last layer
    has none.
    """
    window = metadata.count("attention.sliding_window", MAX_CONTEXT)
    if metadata.is_list(_PATTERN_KEY):
        marks = metadata.layer_sizes(_PATTERN_KEY, n_layer, maximum=1, minimum=0)
        return [window if is_sliding else 0 for is_sliding in marks]
    period = metadata.size(_PATTERN_KEY, MAX_LAYERS, default=_DEFAULT_PERIOD)
    return [window if (index + 1) % period else 0 for index in range(n_layer)]
