"""Implements grouped-query attention over the paged KV cache."""

from collections.abc import Sequence

from ntx_gds.backend.ops.attention import GateDims, GatedOps, SinkOps
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.blocks.caches import CacheSpec
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.rope import Rope
from ntx_gds.models.tensor_map import TensorMap


class Attention(Branch):
    """Computes attn_output(attention(q, k, v)), where q, k and v project the input.

    Args:
        qk_norm: Each head of q and k has an RMS norm before RoPE.
        gated: `attn_q` also gives a sigmoid gate on the attention's output. It cannot be combined
            with `sinks` or `sliding_window`.
        sinks: Each head has a learned attention sink.
        sliding_window: A row sees only so many keys, or all if it is 0. It needs `sinks`,
            because only that op has a window.
    """

    unit_name = "attention"
    matvec_groups = (("attn_q", "attn_k", "attn_v"), ("attn_output",))

    def __init__(
        self,
        tensors: TensorMap,
        dims: Dims,
        rope: Rope,
        *,
        qk_norm: bool = False,
        gated: bool = False,
        sinks: bool = False,
        sliding_window: int = 0,
    ) -> None:
        if sliding_window and not sinks:
            raise ValueError("Attention has a sliding window only together with sinks.")
        if gated and sinks:
            raise ValueError("Attention cannot be gated and have sinks.")
        q_dim = dims.n_head * dims.head_dim
        kv_dim = dims.n_head_kv * dims.head_dim
        gate_dim = q_dim if gated else 0
        self._q_dim = q_dim
        self._qk_norm = qk_norm
        self._gated = gated
        self._rope = rope
        self.ropes = (rope,)
        self._cache = CacheSpec(dims.kv_slot_values, sliding_window)
        self.caches = (self._cache,)
        self.op_dims = (GateDims(q_dim),) if gated else ()
        self.scratch_dims = ScratchDims(q_dim=q_dim, attn_gate_dim=gate_dim)

        qkv_rows = {"attn_q": q_dim + gate_dim, "attn_k": kv_dim, "attn_v": kv_dim}
        claimed = tensors.linears(qkv_rows, dims.n_embd, merged="attn_qkv")
        claimed |= tensors.linear("attn_output", dims.n_embd, q_dim)
        if qk_norm:
            claimed |= tensors.floats("attn_q_norm.weight", dims.head_dim)
            claimed |= tensors.floats("attn_k_norm.weight", dims.head_dim)
        if sinks:
            claimed |= tensors.floats("attn_sinks.weight", dims.n_head)
        self.claimed = claimed

    def run(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        norm = io.norm
        qkv = (linear(weights, "attn_q"), linear(weights, "attn_k"), linear(weights, "attn_v"))
        qk_norms = None
        if self._qk_norm:
            qk_norms = (weights["attn_q_norm.weight"], weights["attn_k_norm.weight"])
        sinks = weights.get("attn_sinks.weight")
        output = linear(weights, "attn_output")

        with ctx.caches.use(self._cache) as (cache, group):
            for chunk in chunks:
                rows = chunk.in_group(group)
                x = rows.of(io.x)
                angles = ctx.angles(self._rope, rows)
                q = f32_view(ctx.scratch.q, rows.size, self._q_dim)
                if self._gated:
                    ops = ctx.ops_as(GatedOps)
                    gates = f32_view(ctx.scratch.attn_gates, rows.size, self._q_dim)
                    ops.project_gated_qkv(x, norm, qkv, qk_norms, angles, rows, cache, q, gates)
                    ops.gated_attention(q, rows, cache, gates, out=q)
                elif sinks is not None:
                    window = self._cache.window
                    ctx.ops.project_qkv(x, norm, qkv, qk_norms, angles, rows, cache, q)
                    ctx.ops_as(SinkOps).sink_attention(q, rows, cache, sinks, window, out=q)
                else:
                    ctx.ops.project_qkv(x, norm, qkv, qk_norms, angles, rows, cache, q)
                    ctx.ops.attention(q, rows, cache, out=q)
                ctx.ops.linear(q, output, out=rows.of(io.out), add=True)
