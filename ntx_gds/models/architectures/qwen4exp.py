"""Qwen3.8-Flash-Next is a Qwen3.5 MoE with four streams, an indexer and an n-gram embedding.

The gated streams have norms of their own, so its branches have none.
"""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Branch
from ntx_gds.models.blocks.delta_net import GatedDeltaNet, read_delta_net_dims
from ntx_gds.models.blocks.mean_indexer import MeanIndexer, read_mean_indexer_dims
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe
from ntx_gds.models.blocks.ngram import NgramEmbedding, read_ngram_config
from ntx_gds.models.blocks.streams.gated import GatedMixer, GatedResidual, read_gated_streams
from ntx_gds.models.metadata import MAX_FF, Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Layer, ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True, has_dense_ffn=False)
    n_ff_shared = metadata.size("expert_shared_feed_forward_length", MAX_FF)
    moe = read_softmax_moe(metadata)
    moe = moe._replace(n_ff_shared=n_ff_shared, has_shared_expert_gate=True)
    delta_net_dims = read_delta_net_dims(metadata)._replace(sigmoid_gate=True)
    streams = read_gated_streams(metadata, dims.n_embd)
    ngram = read_ngram_config(metadata, model_tensors)
    # The sections of its multimodal RoPE differ only for images, so text needs plain RoPE.
    rope = read_rope(metadata, dims.head_dim, partial=True)
    indexer_dims = read_mean_indexer_dims(metadata, dims, rope)

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        branch: Branch
        if "ssm_a" in tensors:
            branch = GatedDeltaNet(tensors, dims.n_embd, delta_net_dims)
        else:
            indexer = MeanIndexer(tensors, indexer_dims, rope)
            branch = Attention(tensors, dims, rope, qk_norm=True, gated=True, indexer=indexer)
        attention = GatedResidual(tensors, "hc_attn", streams, branch)
        ffn = GatedResidual(tensors, "hc_ffn", streams, MoE(tensors, dims.n_embd, moe))
        if ngram and index == ngram.layer:
            return NgramEmbedding(tensors, ngram, streams.n_streams), attention, ffn
        return attention, ffn

    return ModelSpec(
        dims,
        rope,
        build_layer,
        supports_mtp=True,
        head_mixer=GatedMixer(model_tensors, "output_hc", streams),
        build_mtp_mixer=lambda tensors: GatedMixer(tensors, "nextn.hc_head", streams),
    )
