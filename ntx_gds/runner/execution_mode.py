"""Chooses how a pass runs: whether as a CUDA graph, who fetches its experts, and how early."""

from typing import NamedTuple

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.backend.ops.moe import MAX_MATVEC_ROWS
from ntx_gds.planner.plan import Plan
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.expert_prefetch import likelier_half
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.expert_pass import ExpertAccess

# A larger pass has its scratch at an address that moves. Launching its kernels costs nothing beside
# their work.
MAX_GRAPH_ROWS = FEW_ROWS
# In a larger pass, the device would evict what decoding needs. Such a pass also gains from the
# host's way of loading some experts while others compute.
MAX_DEVICE_FETCH_ROWS = MAX_MATVEC_ROWS
MAX_DECODE_PREFETCH_ROWS = 4  # More rows have enough misses to keep the disk busy.


class ExecutionMode(NamedTuple):
    """Says how one pass runs. All modes give the same logits.

    Attributes:
        is_graph: The whole pass is one CUDA graph. Otherwise each op is launched by itself.
        posts_reads: Kernels have the native reader read their misses that are on disk.
        guesses_per_row: A layer predicts so many experts of the next, in order to prefetch them.
        is_prefetch_trial: That number is `PrefetchTrial`'s choice, so it must time the pass.
    """

    is_graph: bool
    expert_access: ExpertAccess
    posts_reads: bool = False
    guesses_per_row: int = 0
    is_prefetch_trial: bool = False


def choose_execution_mode(
    plan: Plan,
    batch: Batch,
    experts: ExpertCache | None,
    *,
    streams_units: bool,
    trial_guesses: int,
    self_draft: bool,
    eager: bool,
) -> ExecutionMode:
    """Returns the fastest mode that the pass allows, at the floor that the pool has now.

    A CUDA graph freezes addresses, and cannot wait for Python. Weights that are in place always
    have the same addresses, so a graph stays valid across a time of `streams_units`.
    """
    num_rows = len(batch.tokens)
    mode = choose_eager_mode(batch, experts)
    # A prefetch needs the next layer's router in VRAM. Besides, streamed units leave the link no
    # idle time for it.
    if streams_units and not self_draft:  # A self-draft uses only VRAM.
        return mode
    if mode.expert_access is ExpertAccess.HOST_FETCH:
        assert experts
        is_prompt = num_rows > MAX_DEVICE_FETCH_ROWS  # Its link would idle from layer to layer.
        return mode._replace(guesses_per_row=likelier_half(experts.top_k) if is_prompt else 0)

    if mode.posts_reads and num_rows <= MAX_DECODE_PREFETCH_ROWS:
        mode = mode._replace(guesses_per_row=trial_guesses, is_prefetch_trial=True)
    return mode._replace(is_graph=not eager and fits_graph(plan, batch))


def fits_graph(plan: Plan, batch: Batch) -> bool:
    """Tells whether blocks whose weights are in VRAM can run the batch as a CUDA graph."""
    # These copy to and from host addresses that differ from pass to pass.
    copies_to_host = plan.kv_ram_bytes > 0 or len(batch.snapshots) > 0
    return not copies_to_host and len(batch.tokens) <= MAX_GRAPH_ROWS


def choose_eager_mode(batch: Batch, experts: ExpertCache | None) -> ExecutionMode:
    """Returns the mode without a graph or a prefetch, as the multi-token prediction layer takes."""
    num_rows = len(batch.tokens)
    if experts is None or experts.all_fit:
        return ExecutionMode(is_graph=False, expert_access=ExpertAccess.RESIDENT)
    if num_rows <= MAX_DEVICE_FETCH_ROWS and experts.device_can_fetch(num_rows):
        return ExecutionMode(
            is_graph=False, expert_access=ExpertAccess.DEVICE_FETCH, posts_reads=experts.reads_disk
        )
    return ExecutionMode(is_graph=False, expert_access=ExpertAccess.HOST_FETCH)
