"""gpt-oss alternates sliding-window and full attention, both with sinks. Every FFN is a MoE."""

from ntx_gds.backend.ops.activation import GPT_OSS_SWIGLU
from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_LAYERS, Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

_MAX_SLIDING_WINDOW = 1 << 24


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True, has_dense_ffn=False)
    moe = read_softmax_moe(metadata)._replace(has_biases=True, activation=GPT_OSS_SWIGLU)
    sliding_window = metadata.size("attention.sliding_window", _MAX_SLIDING_WINDOW)
    period = metadata.size("attention.sliding_window_pattern", MAX_LAYERS, default=2)
    rope = read_rope(metadata, dims.head_dim, yarn_truncate=False)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        window = sliding_window if (index + 1) % period else 0
        attention = Attention(tensors, dims, rope, sinks=True, sliding_window=window)
        ffn = MoE(tensors, dims.n_embd, moe)
        return Residual(tensors, "attn_norm", attention), Residual(
            tensors, "post_attention_norm", ffn
        )

    return ModelSpec(dims, rope, build_layer)
