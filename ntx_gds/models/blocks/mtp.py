"""The start of a multi-token-prediction layer, which joins each hidden state with the token that follows it."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.mtp import MtpDims, MtpOps
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.tensor_map import TensorMap, linear

OWN_HEAD_NORM = "nextn.shared_head_norm.weight"


class MtpInput(Block):
    """The stream holds embeddings, and the scratch `hidden` has the normed states. It replaces the stream."""

    def __init__(self, tensor_map: TensorMap, n_embd: int) -> None:
        self._n_embd, self.sizes = n_embd, MtpDims(2 * n_embd)
        self.unit = tensor_map.unit(
            "join",
            tensor_map.floats("nextn.enorm.weight", n_embd)
            | tensor_map.floats("nextn.hnorm.weight", n_embd)
            | tensor_map.linear("nextn.eh_proj", n_embd, 2 * n_embd)
            | tensor_map.floats(OWN_HEAD_NORM, n_embd, optional=True),
        )

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {
            "hidden": ((rows, self._n_embd), Type.F32),
            "joined": ((chunk_rows, 2 * self._n_embd), Type.F32),
        }

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        for rows in chunks:
            x, joined = rows.of(ctx.x), ctx.scratch["joined"].rows(0, rows.size)
            ctx.extra(MtpOps).norm(x, weights["nextn.enorm.weight"], joined)
            ctx.extra(MtpOps).norm(
                rows.of(ctx.scratch["hidden"]), weights["nextn.hnorm.weight"], joined, self._n_embd
            )
            ctx.ops.linear(joined, linear(weights, "nextn.eh_proj"), out=x)
