"""GLM-5.3-Flash has KDA in most layers, and sparse MLA in every few. It has no RoPE.

Its residual has several streams, joined by mHC and averaged at the end. The MTP layer has one.
"""

from dataclasses import replace

import numpy as np

from ntx_gds.backend.ops.core import Dims
from ntx_gds.models.blocks.base import Branch
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.indexer import SharedPicks
from ntx_gds.models.blocks.kda import KDA, read_kda_dims
from ntx_gds.models.blocks.mla import MLA, MlaConfig
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe, with_swiglu_limits
from ntx_gds.models.blocks.pooled_indexer import PooledIndexer, read_pooled_indexer_dims
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.blocks.streams.mhc import MeanMixer, MhcResidual, read_mhc
from ntx_gds.models.metadata import (
    MAX_EMBD,
    MAX_FF,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    Metadata,
    damaged,
)
from ntx_gds.models.rope import Rope
from ntx_gds.models.spec import Layer, ModelSpec
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.weights.units import Unit

_MAX_KV_LORA_RANK = 4096
_MAX_Q_LORA_RANK = 1 << 16
_NO_ROPE = Rope(inv_freq=np.empty(0), freq_base=0.0)


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = _read_dims(metadata)
    kda_dims = read_kda_dims(metadata)
    mla = _read_mla(metadata)
    indexer_dims = read_pooled_indexer_dims(metadata, mla.q_lora_rank)
    mhc = read_mhc(metadata, dims.n_embd)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=True)
    n_dense_layers = metadata.count("leading_dense_block_count", MAX_LAYERS)
    indexer_units: list[Unit] = []  # of the layers built so far

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        is_mtp = "nextn.eh_proj.weight" in tensors
        indexer = None
        attention: Branch
        if "ssm_a" in tensors:
            attention = KDA(tensors, dims.n_embd, kda_dims)
        elif is_mtp or _has_own_indexer(metadata, index):
            indexer = PooledIndexer(tensors, indexer_dims)
            attention = MLA(tensors, dims, None, mla, indexer)
        elif indexer_units:
            replace(tensors, prefix=f"{tensors.prefix}indexer").ignore_rest()  # It may keep one.
            attention = MLA(tensors, dims, None, mla, SharedPicks(indexer_dims, (*indexer_units,)))
        else:
            raise damaged(metadata.file, f"layer {index} shares an indexer, but follows none")

        layer_moe = with_swiglu_limits(moe, metadata, index)
        ffn: Branch
        if index < n_dense_layers:
            ffn = FeedForward(tensors, dims, layer_moe.shared_activation)
        else:
            ffn = MoE(tensors, dims.n_embd, layer_moe)

        if is_mtp:
            return Residual(tensors, "attn_norm", attention), Residual(tensors, "ffn_norm", ffn)
        attention_block = MhcResidual(tensors, "hc_attn", mhc, "attn_norm", attention)
        if indexer:
            indexer_units.append(attention_block.unit)
        return attention_block, MhcResidual(tensors, "hc_ffn", mhc, "ffn_norm", ffn)

    return ModelSpec(dims, _NO_ROPE, build_layer, supports_mtp=True, head_mixer=MeanMixer(mhc))


def _read_dims(metadata: Metadata) -> Dims:
    """Describes the MLA layers' cache. The file's list of KV heads only tells the layers apart."""
    kv_lora_rank = metadata.size("attention.kv_lora_rank", _MAX_KV_LORA_RANK)
    return Dims(
        n_embd=metadata.size("embedding_length", MAX_EMBD),
        n_head=metadata.size("attention.head_count", MAX_HEADS),
        n_head_kv=1,
        head_dim=kv_lora_rank,
        n_ff=metadata.size("feed_forward_length", MAX_FF),
        vocab_size=metadata.file.tensors["token_embd.weight"].shape[0],
        eps=metadata.positive("attention.layer_norm_rms_epsilon"),
        rope_neox=False,
        kv_lora_rank=kv_lora_rank,
    )


def _read_mla(metadata: Metadata) -> MlaConfig:
    if metadata.count("rope.dimension_count", MAX_HEAD_DIM):
        raise metadata.unsupported("whose keys have a rotated part (rope.dimension_count)")
    qk_head_dim = metadata.size("attention.key_length_mla", MAX_HEAD_DIM)
    return MlaConfig(
        qk_head_dim=qk_head_dim,
        v_head_dim=metadata.size("attention.value_length_mla", MAX_HEAD_DIM),
        q_lora_rank=metadata.size("attention.q_lora_rank", _MAX_Q_LORA_RANK),
        softmax_scale=qk_head_dim**-0.5,
    )


def _has_own_indexer(metadata: Metadata, index: int) -> bool:
    """Reads a flag that the file has for each layer, or once for all, or not at all."""
    key = f"{metadata.architecture}.attention.indexer.types"
    flags = np.asarray(metadata.file.metadata.get(key, True))
    if flags.dtype.kind not in "biu" or (flags.ndim and index >= len(flags)):
        raise damaged(metadata.file, f"{key} has no flag for layer {index}")
    return bool(flags[index] if flags.ndim else flags)
