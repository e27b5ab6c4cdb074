"""Declares grouped-query attention (GQA). Each layer describes its own with a `GqaDims`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class Temperature(NamedTuple):
    """Multiplies a row's scores by 1 + scale * ln(1 + position // period)."""

    scale: float
    period: int


@dataclass(frozen=True)
class GqaDims:
    """The sizes and settings of one layer's attention. `Dims.extras` has each kind in the model.

    Attributes:
        scale: The factor on the scores. None stands for 1 / sqrt(head_dim).
        window: A row attends only to the last so many of the keys that it sees, its own included,
            or to all if this is 0.
        gated: In q's matrix, each head is followed by as many gates on that head's output.
        norm_spans_heads: The norms of q and of k each span all heads together.
        v_from_k: There is no matrix for v, which is k as it was before its norm and RoPE.
        v_norm: Each head of v has an RMS norm without a weight.
    """

    n_head: int
    n_head_kv: int
    head_dim: int
    scale: float | None = None
    window: int = 0
    temperature: Temperature | None = None
    gated: bool = False
    norm_spans_heads: bool = False
    v_from_k: bool = False
    v_norm: bool = False

    @property
    def group_size(self) -> int:
        """Returns how many query heads share a KV head."""
        return self.n_head // self.n_head_kv

    @property
    def q_dim(self) -> int:
        return self.n_head * self.head_dim

    @property
    def kv_dim(self) -> int:
        """Returns the size of a token's keys, which is also that of its values."""
        return self.n_head_kv * self.head_dim

    @property
    def projected_dims(self) -> tuple[int, ...]:
        """Returns the number of outputs of q's matrix, of k's, and of v's if there is one."""
        q_and_gates = 2 * self.q_dim if self.gated else self.q_dim
        if self.v_from_k:
            return q_and_gates, self.kv_dim
        return q_and_gates, self.kv_dim, self.kv_dim

    @property
    def score_scale(self) -> float:
        """Returns `scale`, or its default."""
        return self.scale or self.head_dim**-0.5


class GqaOps(ABC):
    """The two steps of grouped-query attention.

    `cache` is one layer's KV cache, as `Ops` describes it. An entry has every KV head's key, and
    then every KV head's value. `gates` is float32 [row, q_dim], and only for a gated layer.
    """

    @abstractmethod
    def project_qkv(
        self,
        gqa: GqaDims,
        x: Tensor,
        norm: Tensor | None,
        qkv: Sequence[Linear],
        qk_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor | None,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
    ) -> None:
        """Norms x, projects it to q, k and v, and applies RoPE. Stores k and v in the cache.

        Args:
            x: The input, [row, n_embd].
            qkv: The layers whose sizes are `gqa.projected_dims`.
            qk_norms: The weights of RMS norms on q and on k, before RoPE. Each is [head_dim], or
                as long as all its heads if the norm spans them.
            angles: The cosine and sine of each row's angles, [row, pair, 2], or None for no RoPE.
                With fewer than head_dim / 2 pairs, only a head's leading values are rotated.
            out: Receives q, [row, q_dim].
            gates: Receives the sigmoids of the gates.
        """

    @abstractmethod
    def attention(
        self,
        gqa: GqaDims,
        q: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        *,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> None:
        """Computes softmax(scale * q @ k.T) @ v over the keys that each row sees.

        Args:
            q: The queries, [row, q_dim].
            out: Has the shape of `q`, and may be the same tensor.
            gates: They multiply the result.
            sinks: One more score for each head's softmax, which has no value. Float32 [head].
            picks: A row attends only to these keys, which it must see. They are int32 [row, pick]:
                one or more indices among the sequence's keys, and then -1 to the row's end. The
                layer must have no window.
        """
