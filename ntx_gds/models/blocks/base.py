"""Defines the interface of a block, and the context in which a forward pass runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ntx_gds.backend.ops.core import CoreRows, Linear, Ops, Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, RecurrentState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.caches import Caches, CacheSpec
from ntx_gds.models.blocks.scratch import BlockScratch, ScratchDims
from ntx_gds.weights.cores.split import HOST_ROWS, MAPPED_ROWS
from ntx_gds.weights.experts.expert_pass import ExpertPass
from ntx_gds.weights.self_draft import SelfDraftWeights
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.units import Unit

# Device tensors by their GGUF names, without the layer's prefix.
Weights = dict[str, Tensor]

_OpsInterface = TypeVar("_OpsInterface")


def linear(weights: Weights, name: str) -> Linear:
    """Returns the linear layer of that name, with its bias and scale if it has them."""
    weight = weights[f"{name}.weight"]
    bias = weights.get(f"{name}.bias")
    scale = weights.get(f"{name}.scale")
    host_rows = weights.get(f"{name}.weight{HOST_ROWS}")
    if host_rows is None:
        return Linear(weight, bias, scale)
    return Linear(weight, bias, scale, CoreRows(host_rows, weights[f"{name}.weight{MAPPED_ROWS}"]))


def run_whole_block(block: "Block", ctx: "ForwardContext", chunks: Sequence[Rows]) -> None:
    """Leases the block's weights, and queues its ops."""
    with ctx.weights.use(block.unit) as weights:
        block.run(weights | ctx.scales, ctx, chunks)


class ForwardContext(NamedTuple):
    """Holds all that blocks use in a forward pass.

    Attributes:
        x: The residual stream of the whole batch, as float32 [row, n_embd].
        cos_sin: Each row's RoPE angles, as float32 [row, pair, (cos, sin)].
        scales: The architecture's own output scales, named as if the file held them.
        after_chunk: A recurrent block calls it after each chunk, so that states can be saved.
        run_block: The decoder runs each block through it, so a runner can act between blocks.
    """

    ops: Ops
    weights: WeightStore | SelfDraftWeights
    experts: ExpertPass | None
    x: Tensor
    cos_sin: Tensor
    scratch: BlockScratch
    scales: Weights
    caches: Caches
    recurrent_states: Mapping["Block", RecurrentState]
    after_chunk: Callable[["Block", Rows], None] | None = None
    run_block: Callable[["Block", "ForwardContext", Sequence[Rows]], None] = run_whole_block

    def ops_as(self, interface: type[_OpsInterface]) -> _OpsInterface:
        """Returns `ops`, typed as one of the further interfaces in `backend.ops`."""
        assert isinstance(self.ops, interface)
        return self.ops


class Block(ABC):
    """A block norms the residual stream, transforms it, and adds the result back.

    Its constructor claims its tensors, which are leased together as `unit`.

    Attributes:
        caches: The paged caches that it writes or reads.
        state_dims: The sizes of its recurrent state, if it has one for each sequence.
        op_dims: What its ops need to know beyond `Dims`. It ends up in `Dims.extras`.
        scratch_dims: What it needs of the shared scratch buffers.
        matvec_groups: The layers that a pass of one row reads through `linear` as plain matvecs,
            grouped by their input. The CPU's cores may take some of their rows.
    """

    unit: Unit
    op_dims: Hashable | None = None
    scratch_dims = ScratchDims()
    caches: tuple[CacheSpec, ...] = ()
    state_dims: DeltaNetDims | None = None
    matvec_groups: tuple[tuple[str, ...], ...] = ()

    @abstractmethod
    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """Queues the block's ops for every chunk of the batch.

        The loop over chunks is inside the lease, so a prompt of any length reads each weight once.
        """
