"""The start of a multi-token-prediction layer, which joins each hidden state with the token that follows it."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.mtp import Joined, PredictionOps
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.tensor_map import Inventory, linear

OWN_HEAD_NORM = "nextn.shared_head_norm.weight"


class Join(Block):
    """The stream holds embeddings, and the scratch `hidden` has the normed states. It replaces the stream."""

    def __init__(self, have: Inventory, width: int) -> None:
        self._width, self.sizes = width, Joined(2 * width)
        self.unit = have.unit(
            "join",
            have.floats("nextn.enorm.weight", width)
            | have.floats("nextn.hnorm.weight", width)
            | have.linear("nextn.eh_proj", width, 2 * width)
            | have.floats(OWN_HEAD_NORM, width, optional=True),
        )

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {"hidden": ((rows, self._width), Type.F32), "joined": ((chunk_rows, 2 * self._width), Type.F32)}

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        for rows in chunks:
            x, joined = rows.of(s.x), s.scratch["joined"].rows(0, rows.size)
            s.extra(PredictionOps).norm(x, w["nextn.enorm.weight"], joined)
            s.extra(PredictionOps).norm(rows.of(s.scratch["hidden"]), w["nextn.hnorm.weight"], joined, self._width)
            s.ops.linear(joined, linear(w, "nextn.eh_proj"), out=x)
