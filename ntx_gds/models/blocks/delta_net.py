"""Implements Gated DeltaNet, a linear attention with a recurrent state in place of a KV cache."""

from abc import ABC
from collections.abc import Sequence

from ntx_gds.backend.ops.core import Ops, Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights, RecurrentState
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.metadata import MAX_HEAD_DIM, MAX_HEADS, Metadata, damaged
from ntx_gds.models.tensor_map import TensorMap

MAX_CONV_KERNEL = 64
_MAX_INNER_SIZE = 1 << 20


def read_delta_net_dims(metadata: Metadata) -> DeltaNetDims:
    """Reads the dimensions, which GGUF stores under the keys that it has for Mamba."""
    key_heads = metadata.size("ssm.group_count", MAX_HEADS)
    value_heads = metadata.size("ssm.time_step_rank", MAX_HEADS)
    value_dim = metadata.size("ssm.inner_size", _MAX_INNER_SIZE)
    if value_heads % key_heads or value_dim % value_heads:
        raise damaged(
            metadata.file,
            f"its DeltaNet has {value_dim} values in {value_heads} heads "
            f"over {key_heads} key heads",
        )
    return DeltaNetDims(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=metadata.size("ssm.state_size", MAX_HEAD_DIM),
        value_dim=value_dim // value_heads,
        conv_kernel=metadata.size("ssm.conv_kernel", MAX_CONV_KERNEL),
    )


class DeltaRuleBranch(Branch, ABC):
    """A branch whose recurrent state follows the delta rule."""

    def __init__(self, dims: DeltaNetDims) -> None:
        self._dims = dims
        self.states = {self: dims}
        self.op_dims = (dims,)

    def commit_state(self, ops: Ops, state: StateBuffers, slot: int, path: Tensor) -> None:
        assert isinstance(ops, DeltaNetOps)
        ops.commit_delta(RecurrentState(self._dims, *state), slot, path)

    def _state(self, ctx: ForwardContext) -> RecurrentState:
        return RecurrentState(self._dims, *ctx.recurrent_states[self])


class GatedDeltaNet(DeltaRuleBranch):
    """Computes ssm_out(delta_net(h)) of its input h, and advances each sequence's state."""

    unit_name = "attention"

    def __init__(self, tensors: TensorMap, n_embd: int, dims: DeltaNetDims) -> None:
        if dims.by_key_head and "ssm_in.weight" in tensors:  # Early files of Qwen3-Next have it.
            dims = dims._replace(fused_qkvz=True)
        value_dim = dims.value_heads * dims.value_dim
        super().__init__(dims)
        self._value_dim = value_dim
        self.scratch_dims = ScratchDims(delta_net_out_dim=value_dim)

        if dims.fused_qkvz:
            claimed = tensors.linear("ssm_in", dims.channels + value_dim, n_embd)
            self.matvec_groups = (("ssm_in",), ("ssm_out",))
        else:
            qkv_gate_rows = {"attn_qkv": dims.channels, "attn_gate": value_dim}
            claimed = tensors.linears(qkv_gate_rows, n_embd, merged="attn_qkv_gate")
            self.matvec_groups = (("attn_qkv", "attn_gate"), ("ssm_out",))
        claimed |= tensors.matrix("ssm_conv1d.weight", dims.channels, dims.conv_kernel)
        if dims.by_key_head:
            claimed |= tensors.linear("ssm_ba", 2 * dims.value_heads, n_embd)
        else:
            beta_alpha_rows = {"ssm_beta": dims.value_heads, "ssm_alpha": dims.value_heads}
            claimed |= tensors.linears(beta_alpha_rows, n_embd, merged="ssm_beta_alpha")
        claimed |= tensors.floats("ssm_dt.bias", dims.value_heads)
        claimed |= tensors.floats("ssm_a", dims.value_heads)
        claimed |= tensors.floats("ssm_norm.weight", dims.value_dim)
        claimed |= tensors.linear("ssm_out", n_embd, value_dim)
        self.claimed = claimed

    def run(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        ops = ctx.ops_as(DeltaNetOps)
        state = self._state(ctx)
        dims = state.dims
        delta_net = DeltaNetWeights(
            qkv=linear(weights, "ssm_in" if dims.fused_qkvz else "attn_qkv"),
            conv1d=weights["ssm_conv1d.weight"],
            beta=linear(weights, "ssm_ba" if dims.by_key_head else "ssm_beta"),
            alpha=None if dims.by_key_head else linear(weights, "ssm_alpha"),
            dt_bias=weights["ssm_dt.bias"],
            a=weights["ssm_a"],
            norm=weights["ssm_norm.weight"],
            gate=None if dims.fused_qkvz else linear(weights, "attn_gate"),
        )
        output = linear(weights, "ssm_out")

        for rows in chunks:
            values = f32_view(ctx.scratch.delta_net_out, rows.size, self._value_dim)
            ops.delta_net(rows.of(io.x), io.norm, delta_net, rows, state, values)
            if ctx.after_chunk:
                ctx.after_chunk(self, rows)
            ctx.ops.linear(values, output, out=rows.of(io.out), add=True)
