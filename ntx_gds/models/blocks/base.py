"""What every block is, and what it works with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Ops, Rows
from ntx_gds.backend.ops.delta_net import RecurrentState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.self_draft import SelfDraftWeights
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.units import Unit

Weights = dict[str, Tensor]
_Extra = TypeVar("_Extra")


class ForwardContext(NamedTuple):
    """What a pass works with."""

    ops: Ops
    weights: WeightStore | SelfDraftWeights
    experts: ExpertCache | None
    x: Tensor  # [row, width]: the residual stream of the whole batch
    angles: Tensor
    scratch: Mapping[str, Tensor]
    scales: Weights  # the diagram's, named as a file's own would be
    caches: Mapping["Block", Tensor]  # [entry, byte]
    recurrent_states: Mapping["Block", RecurrentState]
    after_chunk: Callable[["Block", Rows], None] | None = (
        None  # for recurrent blocks, so that states can be saved
    )
    prefetch_experts: bool = (
        False  # mixtures guess the next one's picks, so all units must be resident
    )
    run_graph_piece: Callable[[Hashable, Callable[[], None]], None] = lambda key, work: (
        work()
    )  # may replay it, by its key

    def extra(self, kind: type[_Extra]) -> _Extra:
        """The ops, as one of the kinds in `backend.extra`."""
        assert isinstance(self.ops, kind)
        return self.ops


class Block(ABC):
    """Adds to the residual stream. Making one claims its tensors, which are leased as one unit."""

    unit: Unit
    sizes: Hashable | None = None  # for `Dims.extras`
    waits = False  # for the device, so that `run` cannot be replayed as a whole
    has_kv = False  # a layer of the KV cache

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        """Blocks share what has the same name."""
        return {}

    @abstractmethod
    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Chunks are inside the lease, so a prompt of any length reads each weight once."""
