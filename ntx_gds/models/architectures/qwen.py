"""Qwen2 has Llama's layers. Qwen3 adds a norm on each head of q and k, and may be a MoE.

Qwen3-VL's text is Qwen3. The sections of its multimodal RoPE differ only for images.
"""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.windows import WINDOW_KV_TAG, read_windows


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    moe = read_softmax_moe(metadata) if metadata.architecture.endswith("moe") else None
    dims = read_dims(metadata, rope_neox=True, has_dense_ffn=moe is None)
    rope = read_rope(metadata, dims.head_dim)
    qk_norm = metadata.architecture != "qwen2"
    windows = read_windows(metadata)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = Attention(tensors, dims, rope, qk_norm=qk_norm, sliding_window=windows[index])
        ffn = MoE(tensors, dims.n_embd, moe) if moe else FeedForward(tensors, dims)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    kv_tags = (WINDOW_KV_TAG,) if any(windows) else ()
    return ModelSpec(dims, rope, build_layer, kv_tags=kv_tags)
