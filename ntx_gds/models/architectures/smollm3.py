"""SmolLM3 has Llama's layers, but every fourth has no RoPE."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_LAYERS, Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.windows import read_windows

_PATTERN_KEY = "attention.rope_pattern"
_DEFAULT_NO_ROPE_INTERVAL = 4


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=False)
    rope = read_rope(metadata, dims.head_dim)
    has_rope = _read_rope_pattern(metadata)
    windows = read_windows(metadata)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        layer_rope = rope if has_rope[index] else None
        attention = Attention(tensors, dims, layer_rope, sliding_window=windows[index])
        ffn = FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer)


def _read_rope_pattern(metadata: Metadata) -> list[bool]:
    """Tells for each layer whether it has RoPE. Earlier files do not say."""
    n_layer = metadata.size("block_count", MAX_LAYERS)
    if _PATTERN_KEY in metadata:
        return list(map(bool, metadata.layer_sizes(_PATTERN_KEY, n_layer, minimum=0, maximum=1)))
    return [(index + 1) % _DEFAULT_NO_ROPE_INTERVAL != 0 for index in range(n_layer)]
