"""Attention over the paged KV cache, with heads in groups."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.attention import GatedOps, Gates, SinkOps
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.tensor_map import Inventory, linear


class Attention(Block):
    """`window` goes with `sinks`, and `gated` with neither."""

    has_kv = True

    def __init__(
        self,
        have: Inventory,
        dims: Dims,
        *,
        head_norms: bool = False,
        gated: bool = False,
        sinks: bool = False,
        window: int = 0,
    ) -> None:
        self._gated, self._window, self._q_width = gated, window, dims.heads * dims.head_size
        self.sizes = Gates(self._q_width) if gated else None
        tensors = (
            have.floats("attn_norm.weight", dims.width)
            | have.linear("attn_q", (1 + gated) * self._q_width, dims.width)
            | have.linear("attn_k", dims.kv_heads * dims.head_size, dims.width)
            | have.linear("attn_v", dims.kv_heads * dims.head_size, dims.width)
            | have.linear("attn_output", dims.width, self._q_width)
        )
        if head_norms:
            tensors |= have.floats("attn_q_norm.weight", dims.head_size)
            tensors |= have.floats("attn_k_norm.weight", dims.head_size)
        if sinks:
            tensors |= have.floats("attn_sinks.weight", dims.heads)
        self.unit = have.unit("attention", tensors)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return dict.fromkeys(("q", "gates")[: 1 + self._gated], ((chunk_rows, self._q_width), Type.F32))

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        qkv, cache = (linear(w, "attn_q"), linear(w, "attn_k"), linear(w, "attn_v")), s.caches[self]
        head_norms = (w["attn_q_norm.weight"], w["attn_k_norm.weight"]) if "attn_q_norm.weight" in w else None
        for rows in chunks:
            x, q = rows.of(s.x), s.scratch["q"].rows(0, rows.size)
            projection = x, w["attn_norm.weight"], qkv, head_norms, s.angles, rows, cache, q
            if self._gated:
                gates = s.scratch["gates"].rows(0, rows.size)
                s.extra(GatedOps).project_gated_qkv(*projection, gates)
                s.extra(GatedOps).gated_attention(q, rows, cache, gates, out=q)
            elif sinks := w.get("attn_sinks.weight"):
                s.ops.project_qkv(*projection)
                s.extra(SinkOps).sink_attention(q, rows, cache, sinks, self._window, out=q)
            else:
                s.ops.project_qkv(*projection)
                s.ops.attention(q, rows, cache, out=q)
            s.ops.linear(q, linear(w, "attn_output"), out=x, add=True)
