"""Gated DeltaNet: attention by a state of fixed size, which each token decays and corrects.

A state cannot be cut back. So a tree's nodes leave it alone, and each writes a record of what it would add.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class DeltaNetDims(NamedTuple):
    """Value head i goes with key head i % key_heads."""

    key_heads: int
    heads: int  # of values
    key_size: int
    value_size: int
    conv_kernel: int  # of the causal convolution

    @property
    def channels(self) -> int:
        """q, k and v"""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def state_floats(self) -> int:
        """The convolution's last inputs [taps - 1, channel], then the memory [head, key, value]."""
        return (self.conv_kernel - 1) * self.channels + self.heads * self.key_size * self.value_size

    @property
    def record_floats(self) -> int:
        """The convolution's input, then by head: the key, the correction, and the log of the decay since the root."""
        return self.channels + self.heads * (self.key_size + self.value_size + 1)


class DeltaNetWeights(NamedTuple):
    qkv: Linear
    conv1d: Tensor  # [channel, tap]
    beta: Linear  # of the correction, through a sigmoid
    alpha: Linear  # the log of the decay is rate * softplus(step + step_bias)
    dt_bias: Tensor
    a: Tensor
    norm: Tensor  # of each head's result
    gate: Linear  # on that, through silu


class RecurrentState(NamedTuple):
    """Of one layer."""

    dims: DeltaNetDims
    states: Tensor  # float32 [slot, state]
    records: Tensor  # float32 [node, record]


class DeltaNetOps(ABC):
    @abstractmethod
    def delta_net(
        self,
        x: Tensor,
        norm: Tensor,
        w: DeltaNetWeights,
        rows: Rows,
        memory: RecurrentState,
        out: Tensor,
    ) -> None:
        """From the residual stream to out[row, head * value]. A row at position 0 starts from a state of zeros."""

    @abstractmethod
    def commit_delta(self, memory: RecurrentState, slot: int, path: Tensor) -> None:
        """Adds the records of a path, from the root down, to a state."""
