"""SmolLM3 has Llama's layers, but every fourth has no RoPE."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

_NO_ROPE_INTERVAL = 4  # The file does not state it.


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=False)
    rope = read_rope(metadata, dims.head_dim)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        has_rope = (index + 1) % _NO_ROPE_INTERVAL != 0
        attention = Attention(tensors, dims, rope if has_rope else None)
        ffn = FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer)
