"""Declares the ops that add a token's n-gram embedding to the residual streams.

The convolution's history is a recurrent state. As with DeltaNet, a draft tree's nodes leave it
alone and write records, which `commit_ngram` applies.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.tensor import Tensor

MIN_SCORE = 1e-6  # A gate takes the square root of at least this.


class NgramDims(NamedTuple):
    """A model with an n-gram embedding has this in `Dims.extras`."""

    n_embd: int
    n_streams: int
    embedding_dim: int  # the values of all of a token's rows of the table
    conv_kernel: int
    dilation: int

    @property
    def channels(self) -> int:
        return self.n_streams * self.n_embd

    @property
    def history(self) -> int:
        """Returns how many tokens the convolution looks back."""
        return (self.conv_kernel - 1) * self.dilation

    @property
    def state_floats(self) -> int:
        """The state is the convolution's last inputs, [history, channel], the oldest first."""
        return self.history * self.channels

    @property
    def record_floats(self) -> int:
        """A node's record is its input to the convolution."""
        return self.channels


class NgramNorms(NamedTuple):
    """The weights, float32 [channel], of RMS norms that take each stream by itself."""

    key: Tensor
    query: Tensor
    conv: Tensor


class NgramOps(ABC):
    """The arithmetic that follows the projections of an n-gram embedding. `x` is [row, channel]."""

    @abstractmethod
    def add_gated_values(
        self, dims: NgramDims, keys: Tensor, values: Tensor, norms: NgramNorms, x: Tensor
    ) -> None:
        """Adds gate * values to each stream, and replaces its keys with the norm of that addend.

        `keys` is [row, channel], and `values` is [row, n_embd]. With s as the dot product of the
        normed key and the normed stream over sqrt(n_embd), gate = sigmoid(sign(s) * sqrt(|s|)).
        """

    @abstractmethod
    def add_dilated_conv(
        self,
        dims: NgramDims,
        inputs: Tensor,
        weight: Tensor,
        rows: Rows,
        state: StateBuffers,
        x: Tensor,
    ) -> None:
        """Adds the SiLU of a causal convolution of `inputs`, [row, channel], to x.

        `weight` is [channel, conv_kernel], in F32, F16 or BF16. Inputs before position 0 are zeros.
        Committed rows update their sequence's state, and tree nodes write records.
        """

    @abstractmethod
    def commit_ngram(self, dims: NgramDims, state: StateBuffers, slot: int, path: Tensor) -> None:
        """Applies records to the state in `slot`. `path` lists them, int32, from the root down."""
