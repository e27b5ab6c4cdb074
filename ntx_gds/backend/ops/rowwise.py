"""Declares the small steps that no projection can absorb: lone norms, and scales at both ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.backend.tensor import Tensor

MAX_BRANCHES = 2  # So many may run side by side under one post-norm.


class PostNorm(NamedTuple):
    """Says how the outputs of branches join the residual stream. Each weight is [n_embd]."""

    weight: Tensor  # of the norm on their sum
    # If there are several branches, each output first has a norm of its own.
    branch_weights: tuple[Tensor, ...] = ()
    stream_scale: Tensor | None = None  # float32 [1]: a last factor on the whole stream


class RowwiseOps(ABC):
    """Ops that take each row by itself.

    `outputs` are those of up to MAX_BRANCHES branches, as float32 [row, n_embd]. Branches add to
    them, so these ops leave them zero for the next block.
    """

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        """Writes rms_norm(x) * weight to the columns of `out` from `column` on.

        `out` may be `x`. If `weight` is n times as long as a row, row i takes its part i % n.
        """

    @abstractmethod
    def start_stream(self, x: Tensor, scale: float, outputs: Sequence[Tensor]) -> None:
        """Multiplies the embeddings in x by `scale`, and sets the outputs to zero."""

    @abstractmethod
    def add_normed(self, outputs: Sequence[Tensor], norm: PostNorm, x: Tensor) -> None:
        """Computes x = (x + rms_norm(sum of outputs) * weight) * stream_scale, and zeroes them."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces each logit with cap * tanh(logit / cap)."""
