"""Turns the residual stream into logits."""

from ntx_gds.backend.ops.rowwise import RowwiseOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.modelfile.gguf_file import TensorInfo
from ntx_gds.models.blocks.base import ForwardContext, Weights, linear
from ntx_gds.models.blocks.streams.base import StreamMixer
from ntx_gds.models.tensor_map import TensorMap

OUTPUT_NORM = "output_norm.weight"


class LmHead:
    """Computes soft_cap(output(output_norm(mix(x)))). Its unit is always resident.

    Args:
        embedding_table: It serves as `output` if the file has none.
        mixer: It mixes the residual's streams, if there are several. It may replace the norm.
        soft_cap: If this is not 0, each logit becomes cap * tanh(logit / cap).
    """

    def __init__(
        self,
        tensors: TensorMap,
        embedding_table: TensorInfo,
        mixer: StreamMixer | None,
        soft_cap: float,
    ) -> None:
        self._mixer = mixer
        self._soft_cap = soft_cap
        if "output.weight" in tensors:
            claimed = tensors.linear("output", *embedding_table.shape)
        else:
            claimed = {"output.weight": embedding_table}
        if mixer:
            claimed |= mixer.claimed
        if not (mixer and mixer.norms_streams):
            claimed |= tensors.norm("output_norm")
        self.unit = tensors.unit("head", claimed)

    def run(self, ctx: ForwardContext, x: Tensor, out: Tensor) -> None:
        """Queues the logits of some rows of the last layer's output."""
        with ctx.weights.use(self.unit) as weights:
            mixed = self.mix(weights, ctx, x)
            self.project(weights, ctx, mixed, weights.get(OUTPUT_NORM), out)

    def mix(self, weights: Weights, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Returns the rows as one stream. If they have several, it queues their mix."""
        return self._mixer.mix(weights, ctx, x) if self._mixer else x

    def project(
        self, weights: Weights, ctx: ForwardContext, x: Tensor, norm: Tensor | None, out: Tensor
    ) -> None:
        """Queues the logits of rows that have one stream, after their norm if there is one."""
        ctx.ops.linear(x, linear(weights | ctx.scales, "output"), out, norm=norm)
        if self._soft_cap:
            ctx.ops_as(RowwiseOps).soft_cap(out, self._soft_cap)
