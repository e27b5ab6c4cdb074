"""Chooses how a pass runs: which CUDA graphs it has, who fetches its experts, and how early."""

from enum import Enum, auto
from typing import NamedTuple

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.backend.ops.moe import MAX_MATVEC_ROWS
from ntx_gds.planner.plan import Plan
from ntx_gds.runner.batch import Batch
from ntx_gds.weights.experts.cache import ExpertAccess, ExpertCache

# A larger pass has its scratch at an address that moves. Launching its kernels costs nothing beside
# their work.
MAX_GRAPH_ROWS = FEW_ROWS
# In a larger pass, the device would evict what decoding needs. Such a pass also gains from the
# host's way of loading some experts while others compute.
MAX_DEVICE_FETCH_ROWS = MAX_MATVEC_ROWS
MAX_DECODE_PREFETCH_ROWS = 4  # More rows have enough misses to keep the disk busy.


class Graphs(Enum):
    """Says how much of a pass is replayed as CUDA graphs."""

    FULL = auto()  # The whole pass is one graph.
    PIECEWISE = auto()  # The ops between two fetches of experts are a graph each.
    NONE = auto()  # Each op is launched by itself.


class Prefetching(Enum):
    """Says from where a layer loads the experts that it predicts for the next one."""

    NONE = auto()
    FROM_DISK = auto()  # In decode, waiting for an expert in RAM is cheap.
    FROM_RAM_AND_DISK = auto()  # In a prompt, the link would be idle from layer to layer.


class ExecutionMode(NamedTuple):
    """Says how one pass runs. All modes give the same logits.

    `is_prefetch_trial` means that prefetch may or may not pay, so `PrefetchTrial` times the pass.
    """

    graphs: Graphs
    expert_access: ExpertAccess
    prefetching: Prefetching = Prefetching.NONE
    is_prefetch_trial: bool = False


def choose_execution_mode(
    plan: Plan,
    batch: Batch,
    experts: ExpertCache | None,
    *,
    streams_units: bool,
    trial_wants_prefetch: bool,
    self_draft: bool,
    eager: bool,
) -> ExecutionMode:
    """Returns the fastest mode that the pass allows, at the floor that the pool has now.

    A CUDA graph freezes addresses, and cannot wait for the disk or the host. Weights that are in
    place always have the same addresses, so a graph stays valid across a time of `streams_units`.
    """
    num_rows = len(batch.tokens)
    access = _choose_expert_access(experts, num_rows)
    uses_rings = streams_units and not self_draft  # A self-draft uses only VRAM.
    # These copy to and from host addresses that differ from pass to pass.
    copies_to_host = plan.kv_ram_bytes > 0 or len(batch.snapshots) > 0

    # A prefetch needs the next layer's router in VRAM. Besides, streamed units leave the link no
    # idle time for it.
    if uses_rings:
        return ExecutionMode(Graphs.NONE, access)
    if access is not ExpertAccess.HOST_FETCH:
        is_eager = eager or copies_to_host or num_rows > MAX_GRAPH_ROWS
        return ExecutionMode(Graphs.NONE if is_eager else Graphs.FULL, access)

    # Pieces are keyed by their block alone, which is enough only for one ordinary token.
    is_one_token = num_rows == 1 and not batch.tree_mask[0]
    graphs = Graphs.PIECEWISE if is_one_token and not copies_to_host else Graphs.NONE
    assert experts
    if num_rows > MAX_DEVICE_FETCH_ROWS:
        return ExecutionMode(graphs, access, Prefetching.FROM_RAM_AND_DISK)
    if num_rows <= MAX_DECODE_PREFETCH_ROWS and experts.reads_disk:
        prefetching = Prefetching.FROM_DISK if trial_wants_prefetch else Prefetching.NONE
        return ExecutionMode(graphs, access, prefetching, is_prefetch_trial=True)
    return ExecutionMode(graphs, access)


def choose_mtp_mode(batch: Batch, experts: ExpertCache | None) -> ExecutionMode:
    """Returns the mode of the multi-token prediction layer, which is too short for a graph."""
    return ExecutionMode(Graphs.NONE, _choose_expert_access(experts, len(batch.tokens)))


def _choose_expert_access(experts: ExpertCache | None, num_rows: int) -> ExpertAccess:
    if experts is None or experts.all_fit:
        return ExpertAccess.RESIDENT
    if num_rows <= MAX_DEVICE_FETCH_ROWS and experts.device_can_fetch(num_rows):
        return ExpertAccess.DEVICE_FETCH
    return ExpertAccess.HOST_FETCH
