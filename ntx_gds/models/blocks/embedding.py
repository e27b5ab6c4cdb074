"""Starts the residual stream from the tokens' embeddings."""

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.rowwise import RowwiseOps
from ntx_gds.backend.ops.streams import StreamOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import ForwardContext
from ntx_gds.models.blocks.post_norm import branch_outputs
from ntx_gds.models.blocks.scratch import f32_view
from ntx_gds.models.tensor_map import TensorMap


class TokenEmbedding:
    """Claims the table of embeddings. It stays on the host, which sends each batch's rows.

    Args:
        scale: A factor on the embeddings. Only a model with one stream may have one.
    """

    def __init__(self, tensors: TensorMap, vocab_size: int, n_streams: int, scale: float) -> None:
        assert n_streams == 1 or scale == 1
        self._n_streams = n_streams
        self._scale = scale
        claimed = tensors.matrix("token_embd.weight", vocab_size, tensors.n_embd)
        self.table = claimed["token_embd.weight"]
        self.unit = tensors.unit("embedding", claimed)

    def run(self, ctx: ForwardContext, embeddings: Tensor, rows: Rows) -> None:
        """Queues a chunk's rows of `ctx.x`, from its embeddings in the file's type."""
        x = rows.of(ctx.x)
        _, n_embd = embeddings.shape
        if x.shape[1] > n_embd:  # Each stream starts as a copy.
            values = rows.of(f32_view(ctx.scratch.branch_in, ctx.x.shape[0], n_embd))
            ctx.ops.dequantize(embeddings, values)
            ctx.ops_as(StreamOps).repeat_streams(values, x)
            return

        ctx.ops.dequantize(embeddings, x)
        if self._n_streams > 1:  # This is an MTP layer that has one stream, and no post-norms.
            return
        # The outputs that post-norms read must start as zeros.
        outputs = [rows.of(output) for output in branch_outputs(ctx.scratch, n_embd)]
        if outputs or self._scale != 1:
            ctx.ops_as(RowwiseOps).start_stream(x, self._scale, outputs)
