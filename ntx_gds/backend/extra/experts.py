"""The arithmetic of a mixture of experts."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.extra import ExtraOps
from ntx_gds.backend.ops import Linear
from ntx_gds.backend.tensor import Array, Tensor


class Rule(NamedTuple):
    """How a router's logits become picks and weights."""

    used: int
    sigmoid: bool = False  # gives the scores, rather than a softmax
    normalise: bool = True  # the picks' scores, to a sum of 1
    scale: float = 1.0  # on the weights, after that
    groups: int = 1  # equal runs of experts. A group is worth its two best scores
    groups_used: int = 1


class Expert(NamedTuple):
    """down(silu(gate(h)) * up(h)).

    If `clamped`, it is gpt-oss's: down(g * sigmoid(1.702 g) * (u + 1)), with g cut at 7, and u at -7 and 7.
    """

    gate: Linear
    up: Linear
    down: Linear
    clamped: bool = False


class Routing(NamedTuple):
    """A pick is one row's choice of one expert, numbered row * experts used + rank."""

    normed: Tensor  # float32 [row, width]: the experts' input
    picks: Tensor  # int32 [row, rank]: the expert
    weights: Tensor  # float32 [row, rank]

    def rows(self, first: int, count: int) -> "Routing":
        return Routing(*(tensor.rows(first, count) for tensor in self))


class ExpertOps(ExtraOps, ABC):
    feature = "mixtures of experts"

    @abstractmethod
    def route(self, x: Tensor, norm: Tensor, router: Linear, favour: Tensor | None, rule: Rule, out: Routing) -> None:
        """Picks each row's highest scores, the lower expert on a tie. `favour` adds to them for the choice alone."""

    @abstractmethod
    def group(self, picks: Tensor, experts: int, out: Tensor) -> Array:
        """Writes the picks' numbers to `out`, sorted by expert. Returns each expert's count. Blocks."""

    @abstractmethod
    def add_expert(self, routing: Routing, picks: Tensor, expert: Expert, x: Tensor) -> None:
        """For each of one expert's `picks`, x[row] += weight * expert(normed[row])."""

    @abstractmethod
    def run_expert(self, routing: Routing, picks: Tensor, expert: Expert, out: Tensor) -> None:
        """For each of one expert's `picks`, out[row, rank] = weight * expert(normed[row])."""

    @abstractmethod
    def add_picks(self, results: Tensor, x: Tensor) -> None:
        """x[row] += results[row, rank], in order of rank."""

    @abstractmethod
    def add_shared(self, normed: Tensor, expert: Expert, valve: Linear | None, x: Tensor) -> None:
        """x += expert(normed), times sigmoid(valve(normed)), which has one value a row."""
