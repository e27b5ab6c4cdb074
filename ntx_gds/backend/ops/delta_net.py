"""Declares Gated DeltaNet: linear attention, whose state each token decays and corrects.

Kimi Delta Attention (KDA) is the same rule, with a decay for each channel of the key.

A recurrent state cannot be rolled back. So the nodes of a draft tree leave it alone. Each writes a
record of what it would add, and `commit_delta` applies the records of the accepted path.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class DeltaNetDims(NamedTuple):
    """A model with DeltaNet has this in `Dims.extras`.

    Attributes:
        sigmoid_gate: The output gate's activation is a sigmoid, and not SiLU.
        by_key_head: Each key head serves adjacent value heads, and one matrix has their betas and
            then their alphas, key head by key head. Otherwise value head i uses key head
            i % key_heads.
        fused_qkvz: One matrix has q, k, v and the gate, likewise key head by key head.
        channel_decay: The layer is KDA. Its keys and values are alike in number and in size.
        min_log_decay: The negative bound on KDA's log decay, or 0 if it has none.
        qk_eps: The epsilon of the L2 norms of q and k, if it is not that of the RMS norms.
    """

    key_heads: int
    value_heads: int  # of values
    key_dim: int
    value_dim: int
    conv_kernel: int  # the length of the causal convolution
    sigmoid_gate: bool = False
    by_key_head: bool = False
    fused_qkvz: bool = False
    channel_decay: bool = False
    min_log_decay: float = 0.0
    qk_eps: float | None = None

    @property
    def head_decays(self) -> int:
        """Returns how many decays a token has in each head."""
        return self.key_dim if self.channel_decay else 1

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
        correction, and the logs of its decays since the tree's root.
        """
        head_floats = self.key_dim + self.value_dim + self.head_decays
        return self.channels + self.value_heads * head_floats


class DeltaNetWeights(NamedTuple):
    """One layer's weights, but for the output projection. They have GGUF's ssm_* names.

    `alpha` is None where `beta` has its rows too, and `gate` where `qkv` has.
    """

    qkv: Linear  # to [channel]
    conv1d: Tensor  # [channel, conv_kernel]
    beta: Linear  # to [head]. Its sigmoid weighs the correction.
    alpha: Linear | None  # to [head]. The log of the decay is a * softplus(alpha + dt_bias).
    dt_bias: Tensor  # [head]
    a: Tensor  # [head], negative
    norm: Tensor  # [value_dim], for the RMS norm of each head's output
    gate: Linear | None  # to [head * value_dim]. Once activated, it multiplies the normed output.


class KdaWeights(NamedTuple):
    """The same for a KDA layer, whose decay and gate have a rank of `key_dim`.

    With dt = f_b(f_a(x)) + dt_bias, the log of the decay is min_log_decay * sigmoid(-a * dt).
    Without that bound it is a * softplus(dt).
    """

    qkv: tuple[Linear, ...]  # three, each to [head * key_dim]
    conv1d: tuple[Tensor, ...]  # three, each [head * key_dim, conv_kernel]
    beta: Linear  # to [head]
    f_a: Linear  # to [key_dim]
    f_b: Linear  # to [head * key_dim]
    dt_bias: Tensor  # [head * key_dim]
    a: Tensor  # [head], negative
    norm: Tensor  # [value_dim]
    g_a: Linear  # to [key_dim]
    g_b: Linear  # to [head * value_dim], the gate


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
    def kda(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: KdaWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        """Does the same for a KDA layer."""

    @abstractmethod
    def commit_delta(self, state: RecurrentState, slot: int, path: Tensor) -> None:
        """Applies records to the state in `slot`. `path` lists them, int32, from the root down."""
