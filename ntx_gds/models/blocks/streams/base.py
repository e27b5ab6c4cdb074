"""Holds what the kinds of residual with several streams have in common."""

from abc import ABC, abstractmethod

from ntx_gds.backend.ops.streams import StreamDims, StreamRead
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import ForwardContext, Module, Weights
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.tensor_map import Claimed

_MAX_STREAMS = 16


def read_n_streams(metadata: Metadata) -> int:
    return metadata.size("hyper_connection.count", _MAX_STREAMS, minimum=2)


class StreamMixer(Module, ABC):
    """Mixes the streams into one. The LM head and each branch have a mixer of their own.

    Attributes:
        norms_streams: It has a norm of its own, so no other follows it.
    """

    norms_streams = False

    def __init__(self, n_embd: int, dims: StreamDims, claimed: Claimed) -> None:
        self.n_streams = dims.n_streams
        self.claimed = claimed
        self.op_dims = (dims,)
        self.scratch_dims = ScratchDims(
            branch_in_dim=n_embd, branch_out_dim=n_embd, stream_mixing_dim=dims.mixing_floats
        )

    def buffers(self, ctx: ForwardContext) -> StreamRead:
        """Returns the scratch that takes the results of `read`, for all rows of a pass."""
        scratch = ctx.scratch
        num_rows = scratch.branch_in.shape[0]
        return StreamRead(
            input=f32_view(scratch.branch_in, num_rows, self.scratch_dims.branch_in_dim),
            output=f32_view(scratch.branch_out, num_rows, self.scratch_dims.branch_out_dim),
            mixing=f32_view(scratch.stream_mixing, num_rows, self.scratch_dims.stream_mixing_dim),
        )

    def mix(self, weights: Weights, ctx: ForwardContext, x: Tensor, first_row: int = 0) -> Tensor:
        """Queues the mix of the streams `x`. Returns it, in those rows of `buffers`."""
        out = self.buffers(ctx).rows(first_row, x.shape[0])
        self._read(weights, ctx, x, out)
        return out.input

    @abstractmethod
    def _read(self, weights: Weights, ctx: ForwardContext, x: Tensor, out: StreamRead) -> None:
        """Queues the op that fills `out`."""
