"""Declares Gated DeltaNet: linear attention, whose state each token decays and corrects.

A recurrent state cannot be rolled back. So the nodes of a draft tree leave it alone. Each writes a
record of what it would add, and `commit_delta` applies the records of the accepted path.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class DeltaNetDims(NamedTuple):
    """A model with DeltaNet has this in `Dims.extras`. Value head i uses key head i % key_heads."""

    key_heads: int
    value_heads: int  # of values
    key_dim: int
    value_dim: int
    conv_kernel: int  # the length of the causal convolution
    sigmoid_gate: bool = False  # The output gate's activation is a sigmoid, and not SiLU.

    @property
    def channels(self) -> int:
        """Returns the size of q, k and v together, which is the convolution's width."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        """Returns the size of a sequence's state in one layer.

        The state is the convolution's last inputs, [conv_kernel - 1, channel], and then the SSM
        state, [head, key_dim, value_dim].
        """
        conv_floats = (self.conv_kernel - 1) * self.channels
        ssm_floats = self.value_heads * self.key_dim * self.value_dim
        return conv_floats + ssm_floats

    @property
    def record_floats(self) -> int:
        """Returns the size of a tree node's record in one layer.

        The record is the convolution's input, [channel]. Then each head has its key, its
        correction, and the log of its decay since the tree's root.
        """
        return self.channels + self.value_heads * (self.key_dim + self.value_dim + 1)


class DeltaNetWeights(NamedTuple):
    """One layer's weights, but for the output projection. They have GGUF's ssm_* names."""

    qkv: Linear  # to [channel]
    conv1d: Tensor  # [channel, conv_kernel]
    beta: Linear  # to [head]. Its sigmoid weighs the correction.
    alpha: Linear  # to [head]. The log of the decay is a * softplus(alpha + dt_bias).
    dt_bias: Tensor  # [head]
    a: Tensor  # [head], negative
    norm: Tensor  # [value_dim], for the RMS norm of each head's output
    gate: Linear  # to [head * value_dim]. Once activated, it multiplies the normed output.


class RecurrentState(NamedTuple):
    """One layer's states and records, for all sequences."""

    dims: DeltaNetDims
    states: Tensor  # float32 [slot, state_floats]
    records: Tensor  # float32 [node, record_floats]


class DeltaNetOps(ABC):
    """The arithmetic of a Gated DeltaNet layer."""

    @abstractmethod
    def delta_net(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: DeltaNetWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        """Norms x, [row, n_embd], and runs the layer to `out`, [row, heads * value_dim].

        Committed rows update their sequence's state, and tree nodes write records. A row at
        position 0 starts from a state of zeros.
        """

    @abstractmethod
    def commit_delta(self, state: RecurrentState, slot: int, path: Tensor) -> None:
        """Applies records to the state in `slot`. `path` lists them, int32, from the root down."""
