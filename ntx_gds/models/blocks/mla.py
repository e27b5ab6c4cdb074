"""DeepSeek's attention, which caches one short vector a token for all heads."""

from collections.abc import Sequence
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.attention import Latent, LatentOps, LatentSizes
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.tensor_map import Inventory, linear


class Heads(NamedTuple):
    """As they are before they move to the latent's space."""

    key_size: int
    value_size: int
    q_rank: int  # 0 where q is projected in one step
    scale: float  # of the scores


class LatentAttention(Block):
    has_kv = True

    def __init__(self, have: Inventory, dims: Dims, heads: Heads) -> None:
        self._heads, self._out_width = heads, dims.heads * heads.value_size
        plain, q_width = heads.key_size - (dims.head_size - dims.latent), dims.heads * heads.key_size
        self.sizes = LatentSizes(plain, heads.value_size, heads.q_rank)
        tensors = (
            have.floats("attn_norm.weight", dims.width)
            | have.linear("attn_kv_a_mqa", dims.head_size, dims.width)
            | have.floats("attn_kv_a_norm.weight", dims.latent)
            | have.linear("attn_output", dims.width, self._out_width)
        )
        if heads.q_rank:
            tensors |= have.linear("attn_q_a", heads.q_rank, dims.width) | have.linear(
                "attn_q_b", q_width, heads.q_rank
            )
            tensors |= have.floats("attn_q_a_norm.weight", heads.q_rank)
        else:
            tensors |= have.linear("attn_q", q_width, dims.width)
        self._joined_shape = dims.heads, plain + heads.value_size, dims.latent
        if "attn_k_b.weight" in have:
            tensors |= have.matrix("attn_k_b.weight", dims.heads, dims.latent, plain)
            tensors |= have.matrix("attn_v_b.weight", dims.heads, heads.value_size, dims.latent)
        else:  # older files have the two as one
            tensors |= have.matrix("attn_kv_b.weight", dims.heads * (plain + heads.value_size), dims.latent)
        self.unit = have.unit("attention", tensors)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {"attended": ((chunk_rows, self._out_width), Type.F32)}

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        joined, q_down = w.get("attn_kv_b.weight"), None
        if self._heads.q_rank:
            q_down = linear(w, "attn_q_a"), w["attn_q_a_norm.weight"]
        latent = Latent(
            q_down,
            linear(w, "attn_q_b" if q_down else "attn_q"),
            linear(w, "attn_kv_a_mqa"),
            w["attn_kv_a_norm.weight"],
            joined._replace(shape=self._joined_shape) if joined else (w["attn_k_b.weight"], w["attn_v_b.weight"]),
            self._heads.scale,
        )
        for rows in chunks:
            x, out = rows.of(s.x), s.scratch["attended"].rows(0, rows.size)
            s.extra(LatentOps).latent_attention(x, w["attn_norm.weight"], latent, s.angles, rows, s.caches[self], out)
            s.ops.linear(out, linear(w, "attn_output"), out=x, add=True)
