"""Declares pooling, which gives a cache one entry for each run, or *pool*, of `ratio` tokens.

Each token's projections are kept in a *raw* cache with a short window, as FP16. The token that
completes a pool reads them from there. So an unfinished pool is no state that must be rolled back.

A raw KV slot has the token's values and then its gates, for its own pool. Where pools overlap, the
values and gates for the next pool follow. Nothing reads the first part again once the token has
completed a pool, so a node of a draft tree leaves its entry there.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.sparse import Entries
from ntx_gds.backend.tensor import Tensor


@dataclass(frozen=True)
class PoolDims:
    """Describes how tokens are pooled. A model that pools has this in `Dims.extras`.

    Attributes:
        dim: The number of values in an entry.
        ratio: The number of tokens in a pool.
        gated: Each channel weighs the tokens by a softmax of their gates. Otherwise it is the mean.
        overlap: An entry also covers the pool before its own. A token then has 2 * dim values and
            as many gates: first those for the next pool's entry, and then those for its own.
        always_f16: The entries are FP16, whatever --kv-type says.
        rope_start: The first value of an entry that RoPE rotates.
        value_norm_eps: The epsilon of `PoolWeights.value_norm`.
    """

    dim: int
    ratio: int
    gated: bool = False
    overlap: bool = False
    always_f16: bool = False
    rope_start: int = 0
    value_norm_eps: float = 1e-6

    @property
    def num_pools(self) -> int:
        """Returns how many pools an entry covers."""
        return 2 if self.overlap else 1

    @property
    def input_dim(self) -> int:
        """Returns how many values a token is projected to."""
        return self.num_pools * self.dim

    @property
    def raw_values(self) -> int:
        """Returns how many values a token has in the raw cache."""
        return 2 * self.input_dim if self.gated else self.input_dim


@dataclass(frozen=True)
class SharedKVDims:
    """A model that calls `store_shared_kv` has this in `Dims.extras`."""

    head_dim: int
    rope_dim: int


class PoolWeights(NamedTuple):
    """The weights of one pooled cache, in the order in which they apply.

    The position bias may have any weight type, and the others are float32.
    """

    value_norm: tuple[Tensor, Tensor] | None = None  # a LayerNorm's weight and bias, [input_dim]
    position_bias: Tensor | None = None  # [ratio, input_dim]. Gates have it added, and need it.
    norm: Tensor | None = None  # [dim], of an RMS norm on the entry


class PoolingOps(ABC):
    """Writes pooled caches, and the window that DeepSeek-V4 attends to beside them."""

    @abstractmethod
    def pool(
        self,
        values: Tensor,
        gates: Tensor | None,
        weights: PoolWeights,
        angles: Tensor | None,
        rows: Rows,
        cache: Entries,
        dims: PoolDims,
    ) -> None:
        """Stores each row's raw values, and the entry of each pool that a row completes.

        Args:
            values: [row, input_dim], as are `gates`.
            angles: With them, an entry is rotated last of all, as `Dims.rope_neox` says. A row's
                are those of the position `ratio` - 1 before its own.
            rows: They are those of page group 0.
            cache: Its `tree_pages` are the raw cache.
        """

    @abstractmethod
    def store_shared_kv(
        self, q: Tensor, kv: Tensor, kv_norm: Tensor, angles: Tensor, rows: Rows, cache: Entries
    ) -> None:
        """Norms each head of q and kv, and rotates its last values in neighbouring pairs.

        `q` is [row, heads * head_dim]. It changes in place, and its norm has no weight. `kv` is
        [row, head_dim], and goes to the cache. `rows` are those of page group 0.
        """
