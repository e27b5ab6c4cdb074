"""Joins a branch to a residual that has several streams."""

from abc import abstractmethod
from collections.abc import Sequence

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.streams import StreamOps, StreamRead
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.blocks.streams.base import StreamMixer
from ntx_gds.models.tensor_map import TensorMap


class StreamResidual(Residual):
    """Runs the branch on a mix of the streams, and writes its output to all of them."""

    def __init__(
        self, tensors: TensorMap, mixer: StreamMixer, norm: str | None, branch: Branch
    ) -> None:
        super().__init__(tensors, norm, branch, mixer.claimed)
        self.include(mixer)
        self._mixer = mixer

    def read(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> BranchIO:
        for rows in chunks:
            self._mixer.mix(weights, ctx, rows.of(ctx.x), rows.first)
        buffers = self._mixer.buffers(ctx)
        return super().read(weights, ctx, chunks)._replace(x=buffers.input, out=buffers.output)

    def write(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        ops = ctx.ops_as(StreamOps)
        buffers = self._mixer.buffers(ctx)
        for rows in chunks:
            self._write_streams(ops, buffers.rows(rows.first, rows.size), rows.of(ctx.x))

    @abstractmethod
    def _write_streams(self, ops: StreamOps, read: StreamRead, x: Tensor) -> None:
        """Queues the op that updates one chunk's streams."""
