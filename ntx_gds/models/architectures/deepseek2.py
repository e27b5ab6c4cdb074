"""DeepSeek-V3, R1 and Kimi K2 have MLA, a few dense layers, and then MoE with grouped top-k."""

import math
from dataclasses import replace

from ntx_gds.backend.ops.core import Dims
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.mla import MLA, MlaConfig
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import (
    MAX_HEAD_DIM,
    MAX_KV_LORA_RANK,
    MAX_LAYERS,
    MAX_Q_LORA_RANK,
    Metadata,
)
from ntx_gds.models.rope import Rope, read_rope, scaling_factor_key
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims, rope, mla = read_mla(metadata)
    n_dense_layers = metadata.count("leading_dense_block_count", MAX_LAYERS)
    has_score_bias = "exp_probs_b.bias" in model_tensors.layer(n_dense_layers)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=has_score_bias)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        attention = MLA(tensors, dims, rope, mla)
        is_dense = index < n_dense_layers
        ffn = FeedForward(tensors, dims) if is_dense else MoE(tensors, dims.n_embd, moe)
        return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer, supports_mtp=True)


def read_mla(metadata: Metadata) -> tuple[Dims, Rope, MlaConfig]:
    """Reads the dimensions of a model with DeepSeek's MLA, its RoPE and its heads."""
    # In newer files, the keys without the suffix describe the cache rather than the heads.
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    qk_head_dim = metadata.size(f"attention.key_length{suffix}", MAX_HEAD_DIM)
    v_head_dim = metadata.size(f"attention.value_length{suffix}", MAX_HEAD_DIM)
    rope = read_rope(metadata, qk_head_dim, partial=True)
    kv_lora_rank = metadata.size("attention.kv_lora_rank", MAX_KV_LORA_RANK)
    dims = replace(
        read_dims(metadata, rope_neox=False),
        n_head_kv=1,
        head_dim=kv_lora_rank + rope.rotary_dim,
        kv_lora_rank=kv_lora_rank,
    )

    # Its YaRN scales whole attention scores, and leaves the rotated values at their length unless
    # the file states a factor for them.
    mscale = _read_yarn_mscale(metadata, rope)
    rope = replace(rope, mscale=metadata.multiplier("rope.scaling.yarn_attn_factor"))
    mla = MlaConfig(
        qk_head_dim=qk_head_dim,
        v_head_dim=v_head_dim,
        q_lora_rank=metadata.count("attention.q_lora_rank", MAX_Q_LORA_RANK),
        softmax_scale=mscale**2 / qk_head_dim**0.5,
    )
    return dims, rope, mla


def _read_yarn_mscale(metadata: Metadata, rope: Rope) -> float:
    log_multiplier = metadata.multiplier("rope.scaling.yarn_log_multiplier", default=0)
    log_term = log_multiplier * math.log(rope.yarn_factor)
    factor_key = scaling_factor_key(metadata)
    if metadata.multiplier(factor_key) != 1 and not log_term:
        raise metadata.unsupported(
            f"whose rope is scaled ({factor_key}), but not by YaRN with a yarn_log_multiplier"
        )
    return 1 + log_term
