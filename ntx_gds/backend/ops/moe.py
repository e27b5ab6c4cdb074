"""Declares the MoE ops, and the upkeep of the expert cache that needs no help from the host."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.tensor import Tensor
from ntx_gds.native.mailbox import MAX_JOB_ROWS

HALF_LIFE = 128  # An expert's use count halves in this many passes.
# A pass of up to so many rows runs its experts as integer matvecs, which the CPU can match bit for
# bit.
MAX_MATVEC_ROWS = MAX_JOB_ROWS
SLOT_ALIGNMENT = 4096  # Slots start at multiples of this, as direct reads require.

# An expert's location is a row of int32 words, which is `struct ExpertLocation` of
# kernels/moe/experts.cuh. Word 1 is the kernels' own: it says who computes the expert.
SLOT_START = 0  # where its slot is in the VRAM pool, in units of SLOT_ALIGNMENT, or -1
HOST_SLOT = 2  # its slot in RAM, or -1 if kernels can read no copy there
OFFSETS = 3  # Three words say at which bytes of a slot gate, up and down start.
LOCATION_WORDS = 6

# Each layer has these counters in `CacheState`. An expert counts once in a pass.
USES = 0
MISSES = 1  # in VRAM
AWAITED_READS = 2  # These misses were still on disk, or on their way from it.
LANDED_GUESSES = 3  # These misses had just been prefetched from disk to RAM.
LAYER_COUNTERS = 4

DISK_NOTES_BYTES = 1024  # This is room for `struct DiskNotes` of kernels/disk/disk_link.cuh.


class MoeDims(NamedTuple):
    """A MoE model has this in `Dims.extras`."""

    n_expert: int  # in a layer
    top_k: int
    n_ff: int  # of a routed expert
    n_ff_shared: int  # of the shared expert, or 0


class Scoring(IntEnum):
    """Names how a router's logits become scores. The values are GGUF's `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2
    SQRT_SOFTPLUS = 4


class RouterConfig(NamedTuple):
    """Says how a router's logits become the top-k experts and their weights."""

    top_k: int
    scoring: Scoring = Scoring.SOFTMAX
    renormalize: bool = True  # The top-k scores are scaled to a sum of 1.
    scale: float = 1.0  # The weights are multiplied by this last.
    # The experts form `n_group` equal groups, and the top-k come from the best `topk_group`.
    # A group's score is the sum of its two best.
    n_group: int = 1
    topk_group: int = 1
    logit_scale: float = 1.0  # The logits are multiplied by this first.


class ExpertLookup(NamedTuple):
    """Selects each row's experts by its token, so that the scores give only their weights.

    A token may name an expert more than once, and then gets its output that many times. If top_k
    is not the table's width, as in a prediction, rank r takes the column r % width.
    """

    table: Tensor  # int32 [token, column]
    tokens: Tensor  # int32 [row]


class Router(NamedTuple):
    """One layer's router, with the norm before it."""

    norm: Tensor | None  # [n_embd]
    logits: Linear  # to [n_expert]
    # [n_expert]. It is added to the scores for choosing the experts, but not for their weights.
    e_score_correction_bias: Tensor | None
    shared_expert_gate: Linear | None  # to one value, whose sigmoid weighs the shared expert
    config: RouterConfig
    experts_norm: Tensor | None = None  # [n_embd], if the experts' input has another than `norm`
    lookup: ExpertLookup | None = None


class Routing(NamedTuple):
    """A router's output. An expert's rank is its index among the row's top-k."""

    normed: Tensor  # float32 [row, n_embd]: the experts' input
    topk_ids: Tensor  # int32 [row, top_k]
    topk_weights: Tensor  # float32 [row, top_k]
    shared_gates: Tensor  # float32 [row], written only if the router has a shared_expert_gate

    def rows(self, first: int, count: int) -> "Routing":
        return Routing(*(tensor.rows(first, count) for tensor in self))


class ExpertCores(NamedTuple):
    """Lets the CPU's cores compute some of one layer's misses, in RAM."""

    share: Tensor  # float32 [1], in pinned RAM: how much of the missed bytes they should take
    host_slots: Tensor  # as the cores address them
    scratch: Tensor  # device memory, for rows that the device takes over from them


class RamSlots(NamedTuple):
    """Describes the slots in RAM of one size, for a device that evicts from them."""

    slot_to_expert: Tensor  # int32 [slot], which is negative for one that has no expert's bytes
    host_slots: Tensor  # [slot, byte], as the host addresses them


class ExpertDisk(NamedTuple):
    """Lets the device have one layer's misses read from disk; see kernels/disk/read_queue.h."""

    queue: Tensor  # pinned RAM, as kernels address it
    notes: Tensor  # DISK_NOTES_BYTES of device memory, which start as zeros
    patience_s: float  # After so long, the kernel ends and the stream waits in its place.
    reads_to_vram: bool  # Misses are read straight into VRAM, and not by way of RAM.
    locations: Tensor  # of all layers
    ram: RamSlots
    max_guesses: int  # Prefetches may hold so many slots in RAM at once.
    # int32 [row, guess]: the experts that the next layer is likely to select, likeliest first
    guessed_ids: Tensor | None = None
    next_ram: RamSlots | None = None  # the slots for those


class ExpertTable(NamedTuple):
    """Says where one layer's experts are."""

    locations: Tensor  # int32 [expert, LOCATION_WORDS]
    vram: Tensor  # the bytes of the VRAM pool
    # [host slot, byte], in RAM. It is given only in a pass that uses `cache_admit`.
    host_slots: Tensor | None = None
    cores: ExpertCores | None = None
    disk: ExpertDisk | None = None


class ExpertWeights(NamedTuple):
    """One layer's routed experts. Each computes down(activation(gate(h), up(h))).

    Each `Linear.weight` gives only one expert's shape and type, and `table` gives the addresses.
    A bias is [expert, outputs]. A scale is [expert], or [1] if all experts share it.
    """

    gate: Linear
    up: Linear
    down: Linear
    table: ExpertTable
    activation: Activation = SWIGLU


class CacheState(NamedTuple):
    """The expert cache's state on the device.

    An expert without a HOST_SLOT must be in VRAM, unless the table has a `disk`.

    Experts are numbered across layers here, as layer * n_expert + expert. The slots are those of
    the size that the layer uses, from the top of the VRAM pool down.
    """

    locations: Tensor  # int32 [expert, LOCATION_WORDS]
    # float32 [expert]: log2 of its decaying use count, plus the half-lives up to its last use
    scores: Tensor
    slot_to_expert: Tensor  # int32 [slot], with -1 for an empty one
    slot_starts: Tensor  # int32 [slot], as in a location
    num_slots: Tensor  # int32 [1]: So many slots lie above the floor. No other may be touched.
    counters: Tensor  # int32: the number of passes, and then [layer, LAYER_COUNTERS]


class MoeOps(ABC):
    """The arithmetic of a MoE layer. `x` is the residual stream, float32 [row, n_embd].

    After `route`, a pass of up to MAX_MATVEC_ROWS takes `run_experts` and `combine`. A longer one
    takes `add_experts`.
    """

    can_post_reads = False  # Only if this is true may an `ExpertTable` have a `disk`.

    @abstractmethod
    def route(self, x: Tensor, router: Router, out: Routing) -> None:
        """Norms x, and selects each row's top-k experts. On a tie, the lower expert wins."""

    @abstractmethod
    def assign_slots(self, locations: Tensor, slot_starts: Mapping[int, int]) -> None:
        """Sets locations[expert, SLOT_START] for each item of `slot_starts`."""

    @abstractmethod
    def cache_admit(
        self, routing: Routing, layer: int, weights: ExpertWeights, state: CacheState
    ) -> None:
        """Counts the uses of the selected experts, and gives each miss a VRAM slot.

        A miss takes the first empty slot. If there is none, it evicts the expert with the lowest
        score that has a HOST_SLOT and is not in `topk_ids`, and there must be enough of those. Its
        bytes arrive in time for one `run_experts` of all experts. Layer 0 starts a new pass.

        If the table has `cores`, they take the misses with the lowest scores, which get no slot.
        If it has a `disk`, misses without a HOST_SLOT are read from there, and RAM is a cache too.
        """

    @abstractmethod
    def run_experts(
        self, routing: Routing, weights: ExpertWeights, experts: range, out: Tensor
    ) -> None:
        """Runs each row's experts that are among `experts`, to out[row * top_k + rank, n_embd]."""

    @abstractmethod
    def combine(self, routing: Routing, expert_outputs: Tensor, x: Tensor) -> None:
        """Adds the outputs of `run_experts`, times their weights, to x, in order of rank."""

    @abstractmethod
    def add_experts(
        self, routing: Routing, weights: ExpertWeights, experts: range, max_pairs: int, x: Tensor
    ) -> None:
        """Computes x[row] += weight * expert(normed[row]) for these experts, in order of expert.

        `max_pairs` is an upper bound on how many of the `topk_ids` are among `experts`.
        """

    @abstractmethod
    def add_shared(
        self,
        normed: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        shared_gates: Tensor | None,
        x: Tensor,
        activation: Activation = SWIGLU,
    ) -> None:
        """Adds the shared expert's output to x, times `shared_gates`, [row], if those are given."""
