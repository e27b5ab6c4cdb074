"""Implements the gated streams of Qwen3.8-Flash-Next, which take the place of its layers' norms."""

from typing import NamedTuple

from ntx_gds.backend.ops.streams import GatedStreamWeights, StreamDims, StreamOps, StreamRead
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, ForwardContext, Weights, linear
from ntx_gds.models.blocks.streams.base import StreamMixer, read_n_streams
from ntx_gds.models.blocks.streams.residual import StreamResidual
from ntx_gds.models.metadata import MAX_EMBD, Metadata
from ntx_gds.models.tensor_map import TensorMap


class GatedStreamsConfig(NamedTuple):
    """Holds the sizes that all of a model's gated mixers share."""

    n_embd: int
    n_streams: int
    gate_rank: int


def read_gated_streams(metadata: Metadata, n_embd: int) -> GatedStreamsConfig:
    gate_rank = metadata.size("hyper_connection.low_rank", MAX_EMBD)
    return GatedStreamsConfig(n_embd, read_n_streams(metadata), gate_rank)


class GatedMixer(StreamMixer):
    """Norms each stream, gates each value, and averages. Its tensors' names start with `name`.

    With `for_branch`, it also projects the logits of the branch's write.
    """

    norms_streams = True

    def __init__(
        self, tensors: TensorMap, name: str, config: GatedStreamsConfig, *, for_branch: bool = False
    ) -> None:
        self._name = name
        self._for_branch = for_branch
        width = config.n_streams * config.n_embd
        claimed = tensors.flat_floats(f"{name}_norm.weight", width)
        claimed |= tensors.linear(f"{name}_up", width, config.gate_rank)
        if for_branch:
            out_features = {f"{name}_down": config.gate_rank, f"{name}_inject": config.n_streams}
            claimed |= tensors.linears(out_features, width, merged=f"{name}_down_inject")
        else:
            claimed |= tensors.linear(f"{name}_down", config.gate_rank, width)
        super().__init__(config.n_embd, StreamDims(config.n_streams, config.gate_rank), claimed)

    def _read(self, weights: Weights, ctx: ForwardContext, x: Tensor, out: StreamRead) -> None:
        gated = GatedStreamWeights(
            norm=weights[f"{self._name}_norm.weight"],
            down=linear(weights, f"{self._name}_down"),
            up=linear(weights, f"{self._name}_up"),
            inject=linear(weights, f"{self._name}_inject") if self._for_branch else None,
        )
        ctx.ops_as(StreamOps).gated_read(x, gated, out)


class GatedResidual(StreamResidual):
    """Computes x += inject * branch(mean(gates * normed x)), over the streams x."""

    def __init__(
        self, tensors: TensorMap, name: str, config: GatedStreamsConfig, branch: Branch
    ) -> None:
        mixer = GatedMixer(tensors, name, config, for_branch=True)
        super().__init__(tensors, mixer, norm=None, branch=branch)

    def _write_streams(self, ops: StreamOps, read: StreamRead, x: Tensor) -> None:
        ops.gated_write(read, x)
