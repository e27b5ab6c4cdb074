"""Gated DeltaNet: attention by a state of fixed size, which each token decays and corrects.

A state cannot be cut back. So a tree's nodes leave it alone, and each writes a record of what it would add.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class DeltaDims(NamedTuple):
    """Value head i goes with key head i % key_heads."""

    key_heads: int
    heads: int  # of values
    key_size: int
    value_size: int
    taps: int  # of the causal convolution

    @property
    def channels(self) -> int:
        """q, k and v"""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def state_floats(self) -> int:
        """The convolution's last inputs [taps - 1, channel], then the memory [head, key, value]."""
        return (self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size

    @property
    def record_floats(self) -> int:
        """The convolution's input, then by head: the key, the correction, and the log of the decay since the root."""
        return self.channels + self.heads * (self.key_size + self.value_size + 1)


class DeltaNet(NamedTuple):
    qkv: Linear
    convolution: Tensor  # [channel, tap]
    strength: Linear  # of the correction, through a sigmoid
    step: Linear  # the log of the decay is rate * softplus(step + step_bias)
    step_bias: Tensor
    rate: Tensor
    norm: Tensor  # of each head's result
    gate: Linear  # on that, through silu


class Memory(NamedTuple):
    """Of one layer."""

    dims: DeltaDims
    states: Tensor  # float32 [slot, state]
    records: Tensor  # float32 [node, record]


class DeltaOps(ABC):
    @abstractmethod
    def delta_net(self, x: Tensor, norm: Tensor, w: DeltaNet, rows: Rows, memory: Memory, out: Tensor) -> None:
        """From the residual stream to out[row, head * value]. A row at position 0 starts from a state of zeros."""

    @abstractmethod
    def commit_delta(self, memory: Memory, slot: int, path: Tensor) -> None:
        """Adds the records of a path, from the root down, to a state."""
