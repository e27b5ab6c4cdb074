"""Gated DeltaNet, which keeps a state for each sequence instead of a KV cache."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.metadata import Metadata, damaged
from ntx_gds.models.tensor_map import TensorMap, linear


def read_delta_dims(metadata: Metadata) -> DeltaNetDims:
    key_heads, heads = (
        metadata.size("ssm.group_count", 1024),
        metadata.size("ssm.time_step_rank", 1024),
    )
    values = metadata.size("ssm.inner_size", 1 << 20)
    if heads % key_heads or values % heads:
        raise damaged(
            metadata.file,
            f"its DeltaNet has {values} values in {heads} heads over {key_heads} key heads",
        )
    return DeltaNetDims(
        key_heads,
        heads,
        metadata.size("ssm.state_size", 1024),
        values // heads,
        metadata.size("ssm.conv_kernel", 64),
    )


class GatedDeltaNet(Block):
    def __init__(self, tensor_map: TensorMap, n_embd: int, dims: DeltaNetDims) -> None:
        self.dims, self._out_width = dims, dims.heads * dims.value_size
        self.sizes = dims
        self.unit = tensor_map.unit(
            "attention",
            tensor_map.floats("attn_norm.weight", n_embd)
            | tensor_map.linear("attn_qkv", dims.channels, n_embd)
            | tensor_map.matrix("ssm_conv1d.weight", dims.channels, dims.conv_kernel)
            | tensor_map.linear("ssm_beta", dims.heads, n_embd)
            | tensor_map.linear("ssm_alpha", dims.heads, n_embd)
            | tensor_map.floats("ssm_dt.bias", dims.heads)
            | tensor_map.floats("ssm_a", dims.heads)
            | tensor_map.floats("ssm_norm.weight", dims.value_size)
            | tensor_map.linear("attn_gate", self._out_width, n_embd)
            | tensor_map.linear("ssm_out", n_embd, self._out_width),
        )

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {"recalled": ((chunk_rows, self._out_width), Type.F32)}

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        net = DeltaNetWeights(
            qkv=linear(weights, "attn_qkv"),
            conv1d=weights["ssm_conv1d.weight"],
            beta=linear(weights, "ssm_beta"),
            alpha=linear(weights, "ssm_alpha"),
            dt_bias=weights["ssm_dt.bias"],
            a=weights["ssm_a"],
            norm=weights["ssm_norm.weight"],
            gate=linear(weights, "attn_gate"),
        )
        for rows in chunks:
            x, out = rows.of(ctx.x), ctx.scratch["recalled"].rows(0, rows.size)
            ctx.extra(DeltaNetOps).delta_net(
                x, weights["attn_norm.weight"], net, rows, ctx.recurrent_states[self], out
            )
            if ctx.after_chunk:
                ctx.after_chunk(self, rows)
            ctx.ops.linear(out, linear(weights, "ssm_out"), out=x, add=True)
