"""DeepSeek's attention, which caches one short vector a token for all heads."""

from collections.abc import Sequence
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.attention import MlaDims, MlaOps, MlaWeights
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.tensor_map import TensorMap, linear


class MlaHeads(NamedTuple):
    """As they are before they move to the latent's space."""

    key_size: int
    value_size: int
    q_lora_rank: int  # 0 where q is projected in one step
    scale: float  # of the scores


class MLA(Block):
    has_kv = True

    def __init__(self, tensor_map: TensorMap, dims: Dims, heads: MlaHeads) -> None:
        self._heads, self._out_width = heads, dims.heads * heads.value_size
        plain, q_width = (
            heads.key_size - (dims.head_dim - dims.kv_lora_rank),
            dims.heads * heads.key_size,
        )
        self.sizes = MlaDims(plain, heads.value_size, heads.q_lora_rank)
        tensors = (
            tensor_map.floats("attn_norm.weight", dims.n_embd)
            | tensor_map.linear("attn_kv_a_mqa", dims.head_dim, dims.n_embd)
            | tensor_map.floats("attn_kv_a_norm.weight", dims.kv_lora_rank)
            | tensor_map.linear("attn_output", dims.n_embd, self._out_width)
        )
        if heads.q_lora_rank:
            tensors |= tensor_map.linear(
                "attn_q_a", heads.q_lora_rank, dims.n_embd
            ) | tensor_map.linear("attn_q_b", q_width, heads.q_lora_rank)
            tensors |= tensor_map.floats("attn_q_a_norm.weight", heads.q_lora_rank)
        else:
            tensors |= tensor_map.linear("attn_q", q_width, dims.n_embd)
        self._joined_shape = dims.heads, plain + heads.value_size, dims.kv_lora_rank
        if "attn_k_b.weight" in tensor_map:
            tensors |= tensor_map.matrix("attn_k_b.weight", dims.heads, dims.kv_lora_rank, plain)
            tensors |= tensor_map.matrix(
                "attn_v_b.weight", dims.heads, heads.value_size, dims.kv_lora_rank
            )
        else:  # older files have the two as one
            tensors |= tensor_map.matrix(
                "attn_kv_b.weight", dims.heads * (plain + heads.value_size), dims.kv_lora_rank
            )
        self.unit = tensor_map.unit("attention", tensors)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {"attended": ((chunk_rows, self._out_width), Type.F32)}

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        joined, q_down = weights.get("attn_kv_b.weight"), None
        if self._heads.q_lora_rank:
            q_down = linear(weights, "attn_q_a"), weights["attn_q_a_norm.weight"]
        latent = MlaWeights(
            q_down,
            linear(weights, "attn_q_b" if q_down else "attn_q"),
            linear(weights, "attn_kv_a_mqa"),
            weights["attn_kv_a_norm.weight"],
            joined._replace(shape=self._joined_shape)
            if joined
            else (weights["attn_k_b.weight"], weights["attn_v_b.weight"]),
            self._heads.scale,
        )
        for rows in chunks:
            x, out = rows.of(ctx.x), ctx.scratch["attended"].rows(0, rows.size)
            ctx.extra(MlaOps).mla(
                x, weights["attn_norm.weight"], latent, ctx.angles, rows, ctx.caches[self], out
            )
            ctx.ops.linear(out, linear(weights, "attn_output"), out=x, add=True)
