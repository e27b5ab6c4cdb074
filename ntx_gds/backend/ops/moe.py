"""The arithmetic of a mixture of experts, and the bookkeeping of their cache that a device can do alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.tensor import Tensor

HALF_LIFE = 128  # of a use count, in passes
# An expert's place is int32: its VRAM slot, or -1; whether its bytes have yet to come there; its slot in RAM; and
# where gate, up and down start in a slot.
SLOT, MISSED, HOST_SLOT, OFFSETS, LOCATION_WORDS = 0, 1, 2, 3, 6


class MoeDims(NamedTuple):
    n_expert: int
    top_k: int
    n_ff: int
    n_ff_shared: int


class RouterConfig(NamedTuple):
    """How a router's logits become picks and weights."""

    top_k: int
    sigmoid: bool = False  # gives the scores, rather than a softmax
    normalise: bool = True  # the picks' scores, to a sum of 1
    scale: float = 1.0  # on the weights, after that
    n_group: int = 1  # equal runs of experts. A group is worth its two best scores
    topk_group: int = 1


class Router(NamedTuple):
    norm: Tensor
    logits: Linear
    e_score_correction_bias: Tensor | None  # adds to the scores, for the choice alone
    shared_expert_gate: (
        Linear | None
    )  # one value a row, which weighs the shared expert through a sigmoid
    config: RouterConfig


class Routing(NamedTuple):
    """A pick is one row's choice of one expert."""

    normed: Tensor  # float32 [row, width]: the experts' input
    topk_ids: Tensor  # int32 [row, rank]: the expert
    topk_weights: Tensor  # float32 [row, rank]
    shared_gates: Tensor  # float32 [row], if the router has one

    def rows(self, first: int, count: int) -> "Routing":
        return Routing(*(tensor.rows(first, count) for tensor in self))


class ExpertTable(NamedTuple):
    """Where one layer's experts are."""

    locations: Tensor  # [expert, word]
    slots: Tensor  # [slot, byte]
    host_slots: Tensor | None = None  # the slots in RAM, if kernels can read them


class ExpertWeights(NamedTuple):
    """One layer's experts. Each is down(silu(gate(h)) * up(h)).

    If `clamped`, it is gpt-oss's: down(g * sigmoid(1.702 g) * (u + 1)), with g cut at 7, and u at -7 and 7.
    A weight gives only the shape and type. Biases are by expert, and scales by expert or one for all.
    """

    gate: Linear
    up: Linear
    down: Linear
    table: ExpertTable
    clamped: bool = False


class CacheState(NamedTuple):
    """Of a cache whose experts all have a home. They are numbered across layers."""

    locations: Tensor
    scores: Tensor  # float32: log2 of the use count, plus the half-lives before it was taken
    slot_to_expert: Tensor  # int32 [slot], of the layer's pool
    counters: Tensor  # int32: passes; then uses and misses, by layer


class MoeOps(ABC):
    @abstractmethod
    def route(self, x: Tensor, router: Router, out: Routing) -> None:
        """Picks each row's highest scores, the lower expert on a tie."""

    @abstractmethod
    def assign(self, places: Tensor, slots: Mapping[int, int]) -> None:
        """Notes the slots of these experts."""

    @abstractmethod
    def cache_admit(
        self, picks: Tensor, layer: int, stack: ExpertWeights, books: CacheState
    ) -> None:
        """Counts the uses, and gives each miss the slot with the lowest score that no pick has. There must be enough.

        The misses' bytes arrive in time for the ops below. The first layer starts a pass.
        """

    @abstractmethod
    def run_experts(
        self, routing: Routing, stack: ExpertWeights, ranks: Sequence[int], out: Tensor
    ) -> None:
        """For one row, out[rank] = expert(normed)."""

    @abstractmethod
    def combine(self, routing: Routing, results: Tensor, x: Tensor) -> None:
        """For one row, x += weight * results[rank], in order of rank."""

    @abstractmethod
    def add_experts(
        self, routing: Routing, stack: ExpertWeights, experts: range, most_picks: int, x: Tensor
    ) -> None:
        """For each pick of these experts, x[row] += weight * expert(normed[row]), in order of expert."""

    @abstractmethod
    def add_shared(
        self,
        normed: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        valves: Tensor | None,
        x: Tensor,
    ) -> None:
        """x += valve * expert(normed)"""
