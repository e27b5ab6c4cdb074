"""Declares the ops of a residual that has several streams, which are known as hyper-connections.

A branch reads one mix of the streams, and its output is then written to all of them.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.tensor import Tensor


class StreamDims(NamedTuple):
    """A model with several streams has this in `Dims.extras`."""

    n_streams: int
    gate_rank: int = 0  # of the gates of gated streams. It is 0 for mHC.

    @property
    def mixing_floats(self) -> int:
        """Returns how many values a read may leave for the write, for each row."""
        return (2 + self.n_streams) * self.n_streams


class MhcWeights(NamedTuple):
    """The weights of a manifold-constrained hyper-connection (mHC).

    `fn` projects the RMS-normed streams to the logits of the read weights, the write weights and
    the stream mix, in that order. The mix before the LM head has only the first of these.
    """

    fn: Tensor  # [logit, stream * n_embd], of any weight type
    scale: Tensor  # one factor for each of the three kinds of logit
    base: Tensor  # [logit], added after the scale
    eps: float


class GatedStreamWeights(NamedTuple):
    """The weights with which a branch reads gated streams, and those of its write."""

    norm: Tensor  # [stream * n_embd]. Each stream is normed on its own.
    down: Linear  # from the normed streams to [gate_rank]
    up: Linear  # to [stream * n_embd]
    inject: Linear | None  # from the normed streams to [stream]. The LM head's mix has none.


class StreamRead(NamedTuple):
    """Takes the results of a read. All are float32, with a row for each row of the streams."""

    input: Tensor  # [row, n_embd]: the mix of the streams
    output: Tensor  # [row, n_embd], which is set to zero for the branch to add to
    mixing: Tensor  # [row, mixing_floats]: the logits of the write. Only that op may read them.

    def rows(self, first: int, count: int) -> "StreamRead":
        return StreamRead(*(tensor.rows(first, count) for tensor in self))


class StreamOps(ABC):
    """Reads and writes the streams `x`, which are float32 [row, stream * n_embd]."""

    @abstractmethod
    def repeat_streams(self, values: Tensor, x: Tensor) -> None:
        """Sets every stream to `values`, [row, n_embd]."""

    @abstractmethod
    def mean_of_streams(self, x: Tensor, out: Tensor) -> None:
        """Writes the mean of the streams to `out`, [row, n_embd]."""

    @abstractmethod
    def mhc_read(self, x: Tensor, weights: MhcWeights, out: StreamRead) -> None:
        """Sums the streams, each times sigmoid(its read logit) + eps."""

    @abstractmethod
    def mhc_write(self, read: StreamRead, iterations: int, eps: float, x: Tensor) -> None:
        """Sets stream s to 2 * sigmoid(its write logit) * output + sum(mix[t, s] * stream t).

        The mix is a softmax over each row of its logits, made doubly stochastic by so many
        iterations of Sinkhorn's algorithm. The softmax is the first iteration's step over rows.
        """

    @abstractmethod
    def gated_read(self, x: Tensor, weights: GatedStreamWeights, out: StreamRead) -> None:
        """Averages the normed streams h, each value times sigmoid(up(silu(down(h) / streams)))."""

    @abstractmethod
    def gated_write(self, read: StreamRead, x: Tensor) -> None:
        """Adds the output to each stream, times 2 * sigmoid(inject(h) / streams)."""
