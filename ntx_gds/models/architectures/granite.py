"""Granite: Llama, with multipliers on the embeddings, attention scores, residual branches and logits."""

import math
from dataclasses import replace

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.moe import Mixture, read_experts
from ntx_gds.models.metadata import Keys
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import Diagram, read_dims
from ntx_gds.models.tensor_map import Inventory


def draw(keys: Keys, outer: Inventory) -> Diagram:
    if not keys.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for rope in these architectures
        raise keys.unsupported("without rotary embeddings")
    experts = read_experts(keys, "feed_forward_length") if keys.architecture == "granitemoe" else None
    dims = read_dims(keys, rope_halves=False)
    # The stream is kept smaller by the embeddings' multiplier. Only norms read it, and a smaller epsilon hides that.
    stream = keys.multiplier("embedding_scale")
    dims, branch = replace(dims, eps=dims.eps / stream**2), keys.multiplier("residual_scale") / stream
    scales = {
        "attn_q": keys.multiplier("attention.scale", dims.head_size**-0.5) * math.sqrt(dims.head_size),
        "attn_output": branch,
        "ffn_down": branch,
        "output": 1 / keys.multiplier("logit_scale"),
    }

    def layer(have: Inventory, number: int) -> tuple[Block, Block]:
        return Attention(have, dims), Mixture(have, dims.width, experts) if experts else FeedForward(have, dims)

    return Diagram(dims, read_rope(keys, dims.head_size), layer, scales)
