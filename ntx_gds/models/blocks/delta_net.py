"""Gated DeltaNet, which keeps a state for each sequence instead of a KV cache."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import DeltaDims, DeltaNet, DeltaOps
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.metadata import Keys, damaged
from ntx_gds.models.tensor_map import Inventory, linear


def read_delta_dims(keys: Keys) -> DeltaDims:
    key_heads, heads = keys.size("ssm.group_count", 1024), keys.size("ssm.time_step_rank", 1024)
    values = keys.size("ssm.inner_size", 1 << 20)
    if heads % key_heads or values % heads:
        raise damaged(keys.file, f"its DeltaNet has {values} values in {heads} heads over {key_heads} key heads")
    return DeltaDims(
        key_heads, heads, keys.size("ssm.state_size", 1024), values // heads, keys.size("ssm.conv_kernel", 64)
    )


class GatedDeltaNet(Block):
    def __init__(self, have: Inventory, width: int, dims: DeltaDims) -> None:
        self.dims, self._out_width = dims, dims.heads * dims.value_size
        self.sizes = dims
        self.unit = have.unit(
            "attention",
            have.floats("attn_norm.weight", width)
            | have.linear("attn_qkv", dims.channels, width)
            | have.matrix("ssm_conv1d.weight", dims.channels, dims.taps)
            | have.linear("ssm_beta", dims.heads, width)
            | have.linear("ssm_alpha", dims.heads, width)
            | have.floats("ssm_dt.bias", dims.heads)
            | have.floats("ssm_a", dims.heads)
            | have.floats("ssm_norm.weight", dims.value_size)
            | have.linear("attn_gate", self._out_width, width)
            | have.linear("ssm_out", width, self._out_width),
        )

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {"recalled": ((chunk_rows, self._out_width), Type.F32)}

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        net = DeltaNet(
            qkv=linear(w, "attn_qkv"),
            convolution=w["ssm_conv1d.weight"],
            strength=linear(w, "ssm_beta"),
            step=linear(w, "ssm_alpha"),
            step_bias=w["ssm_dt.bias"],
            rate=w["ssm_a"],
            norm=w["ssm_norm.weight"],
            gate=linear(w, "attn_gate"),
        )
        for rows in chunks:
            x, out = rows.of(s.x), s.scratch["recalled"].rows(0, rows.size)
            s.extra(DeltaOps).delta_net(x, w["attn_norm.weight"], net, rows, s.memories[self], out)
            if s.after_chunk:
                s.after_chunk(self, rows)
            s.ops.linear(out, linear(w, "ssm_out"), out=x, add=True)
