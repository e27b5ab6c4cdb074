"""DeepSeek-V4 has four residual streams, compressed attention, and MoE in every layer.

Its first layers look their experts up by the token's id.
"""

from dataclasses import replace

import numpy as np

from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.moe import Scoring
from ntx_gds.models.blocks.compressed_attention import CompressedAttention, CompressedConfig
from ntx_gds.models.blocks.indexer import read_indexer_dims
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe, with_swiglu_limits
from ntx_gds.models.blocks.streams.mhc import MhcMixer, MhcResidual, read_mhc
from ntx_gds.models.metadata import (
    MAX_CONTEXT,
    MAX_EMBD,
    MAX_HEAD_DIM,
    MAX_LAYERS,
    Metadata,
    damaged,
)
from ntx_gds.models.rope import Rope, read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap

# A layer pools nothing, or has short pools among which an indexer picks, or reads all long pools.
_WINDOW_ONLY = 0
_INDEXED_RATIO = 4
_DENSE_RATIO = 128


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = _read_shared_kv_dims(metadata)
    config = _read_attention(metadata, dims)
    ratios = _read_ratios(metadata)
    window_rope, compressed_rope = _read_ropes(metadata, dims.head_dim)
    indexer = read_indexer_dims(metadata)
    if indexer.head_dim < window_rope.rotary_dim:
        raise damaged(metadata.file, "its rope turns more values than an index key has")
    indexer = replace(
        indexer, ratio=_INDEXED_RATIO, rope_start=indexer.head_dim - window_rope.rotary_dim
    )

    mhc = read_mhc(metadata, dims.n_embd)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=False)
    if moe.router.scoring is not Scoring.SQRT_SOFTPLUS:
        raise metadata.unsupported(f"with expert_gating_func {moe.router.scoring.value}")
    n_hash_layers = metadata.size("hash_layer_count", MAX_LAYERS, minimum=0)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        ratio = ratios[index]
        rope = window_rope if ratio == _WINDOW_ONLY else compressed_rope
        layer_indexer = indexer if ratio == _INDEXED_RATIO else None
        attention = CompressedAttention(tensors, dims, rope, config, ratio, layer_indexer)

        layer_moe = with_swiglu_limits(moe, metadata, index)
        if index < n_hash_layers:
            layer_moe = layer_moe._replace(lookup_tokens=dims.vocab_size)
        ffn = MoE(tensors, dims.n_embd, layer_moe)
        tensors.floats("exp_probs_b_vl.bias", moe.n_expert, optional=True)  # Only images use it.
        return (
            MhcResidual(tensors, "hc_attn", mhc, "attn_norm", attention),
            MhcResidual(tensors, "hc_ffn", mhc, "ffn_norm", ffn),
        )

    head_mixer = MhcMixer(model_tensors, "output_hc", mhc)

    def build_mtp_mixer(tensors: TensorMap) -> MhcMixer:
        if "nextn.hc_head_fn.weight" in tensors:
            return MhcMixer(tensors, "nextn.hc_head", mhc)
        return head_mixer

    return ModelSpec(
        dims,
        window_rope,
        build_layer,
        supports_mtp=True,
        head_mixer=head_mixer,
        build_mtp_mixer=build_mtp_mixer,
    )


def _read_shared_kv_dims(metadata: Metadata) -> Dims:
    """Reads the dimensions. As in MLA, a token has one entry, but here all of it is the value."""
    dims = read_dims(metadata, rope_neox=False, has_dense_ffn=False)
    if dims.n_head_kv != 1:
        raise metadata.unsupported(f"whose attention.head_count_kv is {dims.n_head_kv}")
    if (
        metadata.size("attention.value_length", MAX_HEAD_DIM, default=dims.head_dim)
        != dims.head_dim
    ):
        raise metadata.unsupported("whose attention.value_length is not that of a key")
    return replace(dims, kv_lora_rank=dims.head_dim)


def _read_attention(metadata: Metadata, dims: Dims) -> CompressedConfig:
    groups = metadata.size("attention.output_group_count", dims.n_head)
    if dims.n_head % groups:
        raise damaged(metadata.file, f"its {dims.n_head} heads do not form {groups} equal groups")
    return CompressedConfig(
        window=metadata.size("attention.sliding_window", MAX_CONTEXT),
        q_lora_rank=metadata.size("attention.q_lora_rank", MAX_EMBD),
        output_groups=groups,
        output_lora_rank=metadata.size("attention.output_lora_rank", MAX_EMBD),
    )


def _read_ratios(metadata: Metadata) -> list[int]:
    """Returns the number of tokens in each layer's pools."""
    key = "attention.compress_ratios"
    block_count = metadata.size("block_count", MAX_LAYERS)
    ratios = metadata.file.numbers(f"{metadata.architecture}.{key}")[:block_count]
    if len(ratios) < block_count:
        raise damaged(metadata.file, f"{key} has {len(ratios)} values for {block_count} layers")
    unknown = np.setdiff1d(ratios, (_WINDOW_ONLY, _INDEXED_RATIO, _DENSE_RATIO))
    if len(unknown):
        raise metadata.unsupported(f"that pools {unknown[0]} tokens ({key})")
    return [int(ratio) for ratio in ratios]


def _read_ropes(metadata: Metadata, head_dim: int) -> tuple[Rope, Rope]:
    """Returns the RoPE of the layers without pools, which is never scaled, and the others'.

    YaRN changes only the frequencies here, and leaves the rotated values at their length.
    """
    plain = read_rope(metadata, head_dim, partial=True, scaled=False)
    base = metadata.positive("attention.compress_rope_freq_base")
    compressed = read_rope(metadata, head_dim, partial=True, base=base)
    return replace(plain, mscale=1.0), replace(compressed, mscale=1.0)
