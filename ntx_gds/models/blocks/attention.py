"""Attention over the paged KV cache, with heads in groups."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.attention import GateDims, GatedOps, SinkOps
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.tensor_map import TensorMap, linear


class Attention(Block):
    """`window` goes with `sinks`, and `gated` with neither."""

    has_kv = True

    def __init__(
        self,
        tensor_map: TensorMap,
        dims: Dims,
        *,
        head_norms: bool = False,
        gated: bool = False,
        sinks: bool = False,
        window: int = 0,
    ) -> None:
        self._gated, self._window, self._q_width = gated, window, dims.heads * dims.head_dim
        self.sizes = GateDims(self._q_width) if gated else None
        tensors = (
            tensor_map.floats("attn_norm.weight", dims.n_embd)
            | tensor_map.linear("attn_q", (1 + gated) * self._q_width, dims.n_embd)
            | tensor_map.linear("attn_k", dims.kv_heads * dims.head_dim, dims.n_embd)
            | tensor_map.linear("attn_v", dims.kv_heads * dims.head_dim, dims.n_embd)
            | tensor_map.linear("attn_output", dims.n_embd, self._q_width)
        )
        if head_norms:
            tensors |= tensor_map.floats("attn_q_norm.weight", dims.head_dim)
            tensors |= tensor_map.floats("attn_k_norm.weight", dims.head_dim)
        if sinks:
            tensors |= tensor_map.floats("attn_sinks.weight", dims.heads)
        self.unit = tensor_map.unit("attention", tensors)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return dict.fromkeys(
            ("q", "gates")[: 1 + self._gated], ((chunk_rows, self._q_width), Type.F32)
        )

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        qkv, cache = (
            (linear(weights, "attn_q"), linear(weights, "attn_k"), linear(weights, "attn_v")),
            ctx.caches[self],
        )
        head_norms = (
            (weights["attn_q_norm.weight"], weights["attn_k_norm.weight"])
            if "attn_q_norm.weight" in weights
            else None
        )
        for rows in chunks:
            x, q = rows.of(ctx.x), ctx.scratch["q"].rows(0, rows.size)
            projection = x, weights["attn_norm.weight"], qkv, head_norms, ctx.angles, rows, cache, q
            if self._gated:
                gates = ctx.scratch["gates"].rows(0, rows.size)
                ctx.extra(GatedOps).project_gated_qkv(*projection, gates)
                ctx.extra(GatedOps).gated_attention(q, rows, cache, gates, out=q)
            elif sinks := weights.get("attn_sinks.weight"):
                ctx.ops.project_qkv(*projection)
                ctx.extra(SinkOps).sink_attention(q, rows, cache, sinks, self._window, out=q)
            else:
                ctx.ops.project_qkv(*projection)
                ctx.ops.attention(q, rows, cache, out=q)
            ctx.ops.linear(q, linear(weights, "attn_output"), out=x, add=True)
