"""Kinds of attention beyond Llama's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


@dataclass(frozen=True)
class GateDims:
    """In `Dims.extras`, where attention is gated."""

    q_dim: int  # of all heads


class GatedOps(ABC):
    @abstractmethod
    def project_gated_qkv(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor,
    ) -> None:
        """As `project_qkv`, but each head of q is followed by as many values, whose sigmoids go to `gates`."""

    @abstractmethod
    def gated_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, gates: Tensor, out: Tensor
    ) -> None:
        """As `attention`, times the gates."""


class SinkOps(ABC):
    @abstractmethod
    def sink_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, sinks: Tensor, window: int, out: Tensor
    ) -> None:
        """As `attention`, with one more score for each head, which has no value.

        Of the keys that a row sees, only the last `window` count, its own included. 0 is all.
        """


class MlaDims(NamedTuple):
    qk_nope_head_dim: int  # of a head's query and key, the values that are not rotated
    v_head_dim: int
    q_lora_rank: int  # 0 where q is projected in one step


class MlaWeights(NamedTuple):
    """A token's cache entry is its latent, then one rotated key for all heads. Queries move to that space."""

    q_down: tuple[Linear, Tensor] | None  # with its norm
    q: Linear  # to [head, plain values then rotated ones]
    kv_down: Linear  # to the latent and the key
    kv_norm: Tensor
    up: (
        tuple[Tensor, Tensor] | Tensor
    )  # [head, latent, plain] and [head, value, latent], or [head, both, latent]
    scale: float  # of the scores


class MlaOps(ABC):
    @abstractmethod
    def mla(
        self,
        x: Tensor,
        norm: Tensor,
        w: MlaWeights,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        """From the residual stream to out[row, head * value], storing the rows' entries on the way."""
