"""Implements Kimi Delta Attention (KDA): Gated DeltaNet with a decay for each key channel."""

import math
from collections.abc import Sequence

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, KdaWeights
from ntx_gds.models.blocks.base import BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.blocks.delta_net import MAX_CONV_KERNEL, DeltaRuleBranch
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.metadata import MAX_HEAD_DIM, MAX_HEADS, Metadata, damaged
from ntx_gds.models.tensor_map import TensorMap

_QK_EPS = 1e-6  # The makers' kernels have this, whatever the epsilon of the RMS norms.
_PROJECTIONS = ("attn_q", "attn_k", "attn_v")
_CONVOLUTIONS = ("ssm_conv1d_q.weight", "ssm_conv1d_k.weight", "ssm_conv1d_v.weight")


def read_kda_dims(metadata: Metadata) -> DeltaNetDims:
    """Reads the dimensions. The KDA layers have as many heads as the attention layers."""
    heads = metadata.size("attention.head_count", MAX_HEADS)
    head_dim = metadata.size("kda.head_dim", MAX_HEAD_DIM)
    bound_key = f"{metadata.architecture}.kda.gate_lower_bound"
    bound = metadata.file.number(bound_key, -math.inf)
    if not bound < 0:
        raise damaged(metadata.file, f"{bound_key} is {bound}, but must be a negative number")
    return DeltaNetDims(
        key_heads=heads,
        value_heads=heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv_kernel=metadata.size("ssm.conv_kernel", MAX_CONV_KERNEL),
        sigmoid_gate=True,
        channel_decay=True,
        min_log_decay=bound if math.isfinite(bound) else 0.0,
        qk_eps=_QK_EPS,
    )


class KDA(DeltaRuleBranch):
    """Computes attn_output(kda(h)) of its input h, and advances each sequence's state."""

    unit_name = "attention"
    matvec_groups = (_PROJECTIONS, ("attn_output",))

    def __init__(self, tensors: TensorMap, n_embd: int, dims: DeltaNetDims) -> None:
        width = dims.value_heads * dims.value_dim
        rank = dims.key_dim
        super().__init__(dims)
        self._width = width
        self.scratch_dims = ScratchDims(delta_net_out_dim=width)

        claimed = tensors.linears(dict.fromkeys(_PROJECTIONS, width), n_embd, merged="attn_qkv")
        for name in _CONVOLUTIONS:
            claimed |= tensors.matrix(name, width, 1, dims.conv_kernel)
        claimed |= tensors.linear("ssm_beta", dims.value_heads, n_embd)
        claimed |= tensors.linear("ssm_f_a", rank, n_embd)
        claimed |= tensors.linear("ssm_f_b", width, rank)
        claimed |= tensors.floats("ssm_dt.bias", width)
        claimed |= tensors.floats("ssm_a", dims.value_heads)
        claimed |= tensors.floats("ssm_norm.weight", dims.value_dim)
        claimed |= tensors.linear("ssm_g_a", rank, n_embd)
        claimed |= tensors.linear("ssm_g_b", width, rank)
        claimed |= tensors.linear("attn_output", n_embd, width)
        self.claimed = claimed

    def run(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        ops = ctx.ops_as(DeltaNetOps)
        state = self._state(ctx)
        conv_shape = (self._width, state.dims.conv_kernel)
        kda = KdaWeights(
            qkv=tuple(linear(weights, name) for name in _PROJECTIONS),
            conv1d=tuple(weights[name]._replace(shape=conv_shape) for name in _CONVOLUTIONS),
            beta=linear(weights, "ssm_beta"),
            f_a=linear(weights, "ssm_f_a"),
            f_b=linear(weights, "ssm_f_b"),
            dt_bias=weights["ssm_dt.bias"],
            a=weights["ssm_a"],
            norm=weights["ssm_norm.weight"],
            g_a=linear(weights, "ssm_g_a"),
            g_b=linear(weights, "ssm_g_b"),
        )
        output = linear(weights, "attn_output")

        for rows in chunks:
            values = f32_view(ctx.scratch.delta_net_out, rows.size, self._width)
            ops.kda(rows.of(io.x), io.norm, kda, rows, state, values)
            if ctx.after_chunk:
                ctx.after_chunk(self, rows)
            ctx.ops.linear(values, output, out=rows.of(io.out), add=True)
