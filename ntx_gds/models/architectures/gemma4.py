"""Gemma 4 is Gemma 3 with wider heads in its global layers, and may have experts beside its FFN."""

import math
from dataclasses import replace

from ntx_gds.backend.ops.activation import GEGLU
from ntx_gds.models.architectures.gemma3 import WINDOW_PERIOD
from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import MoeConfig, read_softmax_moe
from ntx_gds.models.blocks.post_norm import NormedBranch, ParallelResidual, PostNormResidual
from ntx_gds.models.metadata import (
    MAX_EMBD,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    Metadata,
    damaged,
)
from ntx_gds.models.rope import Rope, read_freq_factors, read_rope, read_window_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.models.windows import read_windows

_LAYER_SCALE = "layer_output_scale"


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    _refuse_edge_variants(metadata)
    n_layer = metadata.size("block_count", MAX_LAYERS)
    windows = read_windows(metadata, default_period=WINDOW_PERIOD)
    kv_heads = metadata.layer_sizes("attention.head_count_kv", n_layer, maximum=MAX_HEADS)
    dims_by_layer = [read_dims(metadata, rope_neox=True, n_head_kv=each) for each in kv_heads]
    dims = dims_by_layer[-1]  # Its `head_dim` is that of the global layers.
    window_head_dim = _read_window_head_dim(metadata, default=dims.head_dim)
    global_rope = _read_global_rope(metadata, model_tensors, dims.head_dim, is_used=0 in windows)
    window_rope = read_window_rope(metadata, window_head_dim)
    moe = _read_moe(metadata, dims.n_embd) if metadata.count("expert_count", MAX_EXPERTS) else None

    def build_attention(tensors: TensorMap, index: int) -> Block:
        window = windows[index]
        attention = Attention(
            tensors,
            replace(dims_by_layer[index], head_dim=window_head_dim if window else dims.head_dim),
            window_rope if window else global_rope,
            qk_norm=True,
            v_norm=True,
            v_from_k="attn_v.weight" not in tensors and "attn_qkv.weight" not in tensors,
            sliding_window=window,
            scale=1.0,
        )
        normed = NormedBranch("attn_norm", attention, "post_attention_norm")
        return PostNormResidual(tensors, normed)

    def build_ffn(tensors: TensorMap) -> Block:
        dense = FeedForward(tensors, dims, GEGLU)
        if not (moe and "ffn_gate_inp.weight" in tensors):
            normed = NormedBranch("ffn_norm", dense, "post_ffw_norm")
            return PostNormResidual(tensors, normed, stream_scale=_LAYER_SCALE)
        return ParallelResidual(
            tensors,
            NormedBranch("pre_ffw_norm_2", MoE(tensors, dims.n_embd, moe), "post_ffw_norm_2"),
            NormedBranch("ffn_norm", dense, "post_ffw_norm_1"),
            sum_norm="post_ffw_norm",
            stream_scale=_LAYER_SCALE,
        )

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        return build_attention(tensors, index), build_ffn(tensors)

    return ModelSpec(
        dims,
        global_rope,
        build_layer,
        embedding_scale=math.sqrt(dims.n_embd),
        logit_soft_cap=metadata.multiplier("final_logit_softcapping", default=0.0),
    )


def _refuse_edge_variants(metadata: Metadata) -> None:
    """Refuses what the small models, E2B and E4B, have."""
    if metadata.count("embedding_length_per_layer_input", MAX_EMBD):
        raise metadata.unsupported(
            "with per-layer inputs (embedding_length_per_layer_input), as in E2B and E4B"
        )
    if metadata.count("attention.shared_kv_layers", MAX_LAYERS):
        raise metadata.unsupported(
            "whose layers share a KV cache (attention.shared_kv_layers), as in E2B and E4B"
        )


def _read_window_head_dim(metadata: Metadata, *, default: int) -> int:
    head_dim = metadata.size("attention.key_length_swa", MAX_HEAD_DIM, default=default)
    v_head_dim = metadata.size("attention.value_length_swa", MAX_HEAD_DIM, default=head_dim)
    if head_dim % 2:
        raise damaged(metadata.file, f"its attention.key_length_swa is odd, at {head_dim}")
    if v_head_dim != head_dim:
        raise metadata.unsupported(
            f"whose attention.value_length_swa is {v_head_dim} where a key has {head_dim} values"
        )
    return head_dim


def _read_global_rope(
    metadata: Metadata, model_tensors: TensorMap, head_dim: int, *, is_used: bool
) -> Rope:
    """Reads a RoPE that turns only its fastest pairs. The others have huge `rope_freqs`."""
    if not model_tensors.floats("rope_freqs.weight", head_dim // 2, optional=not is_used):
        return read_rope(metadata, head_dim)
    return read_rope(metadata, head_dim, freq_factors=read_freq_factors(metadata.file))


def _read_moe(metadata: Metadata, n_embd: int) -> MoeConfig:
    """Reads the experts' sizes. The file stores the scale of each as its down matrix's."""
    moe = read_softmax_moe(metadata)
    router = moe.router._replace(logit_scale=n_embd**-0.5)
    return moe._replace(router=router, activation=GEGLU, has_router_norm=True)
