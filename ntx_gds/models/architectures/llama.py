"""Llama 2 and 3, Mistral and SmolLM have attention and a dense FFN. Mixtral has a MoE instead.

Mistral may have a sliding window. Ministral 3 and Devstral 2, whose architecture is `mistral3`,
sharpen their attention as the position grows.
"""

from ntx_gds.backend.ops.gqa import Temperature
from ntx_gds.modelfile.gguf_file import WINDOW_KEY
from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_EXPERTS, Metadata, damaged
from ntx_gds.models.rope import read_freq_factors, read_original_context, read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.windows import WINDOW_KV_TAG

_MAX_SLIDING_WINDOW = 1 << 24
# An earlier release stored a Mistral's window in place of its trained length. This is Mistral 7B's.
# Where every layer slides, no length takes a query further from its keys than in training.
_ASSUMED_CONTEXT = 32_768


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    moe = None
    if metadata.count("expert_count", MAX_EXPERTS):
        moe = read_softmax_moe(metadata, n_ff_key="feed_forward_length")
    # llama.cpp's converter permutes q and k, so that RoPE rotates neighbouring values.
    dims = read_dims(metadata, rope_neox=False)
    stated_window = metadata.count("attention.sliding_window", _MAX_SLIDING_WINDOW)
    earlier_window = _read_earlier_window(metadata)
    window = stated_window or earlier_window

    temperature = None
    mscale_all_dim = 0.0
    if metadata.architecture == "mistral3":
        temperature = _read_temperature(metadata)
        mscale_all_dim = metadata.multiplier("rope.scaling.yarn_log_multiplier", default=0)
    llama3_scaling = model_tensors.floats("rope_freqs.weight", dims.head_dim // 2, optional=True)
    freq_factors = read_freq_factors(metadata.file) if llama3_scaling else 1.0
    rope = read_rope(
        metadata, dims.head_dim, freq_factors=freq_factors, mscale_all_dim=mscale_all_dim
    )

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope, sliding_window=window, temperature=temperature)
        ffn = MoE(tensors, dims.n_embd, moe) if moe else FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    kv_tags = (WINDOW_KV_TAG,) if stated_window else ()
    trained_context = max(earlier_window, _ASSUMED_CONTEXT) if earlier_window else None
    return ModelSpec(dims, rope, build_layer, kv_tags=kv_tags, trained_context=trained_context)


def _read_earlier_window(metadata: Metadata) -> int:
    """Returns the window of a Mistral that an earlier release of ntx-gds converted, or else 0."""
    window = metadata.file.integer(WINDOW_KEY, 0)
    if not 0 <= window <= _MAX_SLIDING_WINDOW:
        raise damaged(metadata.file, f"{WINDOW_KEY} is {window}")
    return window


def _read_temperature(metadata: Metadata) -> Temperature | None:
    scale = metadata.multiplier("attention.temperature_scale", default=0)
    return Temperature(scale, period=read_original_context(metadata)) if scale else None
