"""Implements manifold-constrained hyper-connections (mHC), as in DeepSeek-V4 and GLM-5.3-Flash.

Each token has its own weights for reading the streams, for writing to them, and for mixing them.
"""

from typing import NamedTuple

from ntx_gds.backend.ops.streams import MhcWeights, StreamDims, StreamOps, StreamRead
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, ForwardContext, Weights
from ntx_gds.models.blocks.streams.base import StreamMixer, read_n_streams
from ntx_gds.models.blocks.streams.residual import StreamResidual
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.tensor_map import TensorMap

_MAX_SINKHORN_ITERATIONS = 1000


class MhcConfig(NamedTuple):
    """Holds the settings that all of a model's hyper-connections share."""

    n_embd: int
    n_streams: int
    sinkhorn_iterations: int
    eps: float


def read_mhc(metadata: Metadata, n_embd: int) -> MhcConfig:
    iterations = metadata.size("hyper_connection.sinkhorn_iterations", _MAX_SINKHORN_ITERATIONS)
    eps = metadata.positive("hyper_connection.epsilon")
    return MhcConfig(n_embd, read_n_streams(metadata), iterations, eps)


class MhcMixer(StreamMixer):
    """Sums the streams with learned weights. Its tensors' names start with `name`.

    With `for_branch`, its projection also gives the logits of the branch's write.
    """

    def __init__(
        self, tensors: TensorMap, name: str, config: MhcConfig, *, for_branch: bool = False
    ) -> None:
        self._name = name
        self._eps = config.eps
        dims = StreamDims(config.n_streams)
        num_logits = dims.mixing_floats if for_branch else config.n_streams
        claimed = tensors.matrix(f"{name}_fn.weight", num_logits, config.n_streams * config.n_embd)
        claimed |= tensors.floats(f"{name}_scale.weight", 3 if for_branch else 1)
        claimed |= tensors.floats(f"{name}_base.weight", num_logits)
        super().__init__(config.n_embd, dims, claimed)

    def _read(self, weights: Weights, ctx: ForwardContext, x: Tensor, out: StreamRead) -> None:
        mhc = MhcWeights(
            fn=weights[f"{self._name}_fn.weight"],
            scale=weights[f"{self._name}_scale.weight"],
            base=weights[f"{self._name}_base.weight"],
            eps=self._eps,
        )
        ctx.ops_as(StreamOps).mhc_read(x, mhc, out)


class MeanMixer(StreamMixer):
    """Averages the streams."""

    def __init__(self, config: MhcConfig) -> None:
        super().__init__(config.n_embd, StreamDims(config.n_streams), claimed={})

    def _read(self, weights: Weights, ctx: ForwardContext, x: Tensor, out: StreamRead) -> None:
        ctx.ops_as(StreamOps).mean_of_streams(x, out.input)


class MhcResidual(StreamResidual):
    """Computes x = mix @ x + write * branch(rms_norm(read @ x) * norm), over the streams x."""

    def __init__(
        self, tensors: TensorMap, name: str, config: MhcConfig, norm: str, branch: Branch
    ) -> None:
        super().__init__(tensors, MhcMixer(tensors, name, config, for_branch=True), norm, branch)
        self._config = config

    def _write_streams(self, ops: StreamOps, read: StreamRead, x: Tensor) -> None:
        ops.mhc_write(read, self._config.sinkhorn_iterations, self._config.eps, x)
