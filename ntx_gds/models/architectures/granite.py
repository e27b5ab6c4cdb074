"""Granite: Llama, with multipliers on the embeddings, attention scores, residual branches and logits."""

import math
from dataclasses import replace

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import MoE, read_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    if not metadata.flag(
        "rope.scaling.finetuned", True
    ):  # llama.cpp's switch for rope in these architectures
        raise metadata.unsupported("without rotary embeddings")
    experts = (
        read_experts(metadata, "feed_forward_length")
        if metadata.architecture == "granitemoe"
        else None
    )
    dims = read_dims(metadata, rope_neox=False)
    # The stream is kept smaller by the embeddings' multiplier. Only norms read it, and a smaller epsilon hides that.
    stream = metadata.multiplier("embedding_scale")
    dims, branch = (
        replace(dims, eps=dims.eps / stream**2),
        metadata.multiplier("residual_scale") / stream,
    )
    scales = {
        "attn_q": metadata.multiplier("attention.scale", dims.head_dim**-0.5)
        * math.sqrt(dims.head_dim),
        "attn_output": branch,
        "ffn_down": branch,
        "output": 1 / metadata.multiplier("logit_scale"),
    }

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        return Attention(tensor_map, dims), MoE(
            tensor_map, dims.n_embd, experts
        ) if experts else FeedForward(tensor_map, dims)

    return ModelSpec(dims, read_rope(metadata, dims.head_dim), layer, scales)
