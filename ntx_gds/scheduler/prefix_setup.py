"""Sizes a workload's prefix cache from the RAM that the plan has left over."""

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.backend.pinning import LatePinner
from ntx_gds.io.host_memory import available_ram
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.residency import IdlePolicy
from ntx_gds.kvcache.resume_points import conversation_pages
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.planner.fit import MIN_CHECKPOINTS
from ntx_gds.planner.workload import InteractiveWorkload, Workload
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner

_MAX_SPILL_FACTOR = 4  # Prefixes in RAM take at most this multiple of the KV cache.
_MAX_CHECKPOINTS = 64
# Without RAM, idle prefixes of so many tokens stay in VRAM, so that short chats can take turns.
_MIN_KEPT_TOKENS = 4096


def make_prefix_cache(
    runner: ModelRunner, workload: Workload | None, disk_cache: DiskCache | None, reporter: Reporter
) -> PrefixCache:
    """Gives spare host RAM to the prefix cache. Checkpoints of recurrent states get half."""
    plan = runner.plan
    if workload is None:  # No later request could use a prefix.
        idle_policy = IdlePolicy(plan.free_pages, kept_conversations=0)
        return PrefixCache(runner.pages, runner.kv, idle_policy=idle_policy)

    model = runner.model
    embedding_bytes = model.embedding.nbytes if plan.embedding_in_ram else 0
    free_bytes = available_ram() - plan.late_ram_bytes
    spare_bytes = min(plan.ram_budget - plan.ram_bytes - embedding_bytes, free_bytes // 2)

    num_checkpoints = 0
    if model.state_bytes:
        affordable = spare_bytes // 2 // model.state_bytes
        num_checkpoints = min(max(affordable, MIN_CHECKPOINTS), _MAX_CHECKPOINTS)

    is_interactive = isinstance(workload, InteractiveWorkload)
    spill_pages = 0
    idle_policy = IdlePolicy()  # A batch job's plan expects every page to be in use.
    if is_interactive:
        spill_bytes = max(spare_bytes - num_checkpoints * model.state_bytes, 0)
        max_spill_pages = _MAX_SPILL_FACTOR * plan.capacity.pages
        spill_pages = min(spill_bytes // runner.kv.page_bytes, max_spill_pages)
        kept_pages = conversation_pages(plan.capacity.windows, _MIN_KEPT_TOKENS // PAGE_SIZE)
        idle_policy = IdlePolicy(plan.free_pages, min_kept_pages=kept_pages)

    checkpoints = CheckpointPolicy(num_checkpoints, is_interactive)
    pinner = LatePinner(runner.backend, reporter, "cached prompts")
    return PrefixCache(
        runner.pages,
        runner.kv,
        spill_pages,
        disk_cache,
        checkpoints,
        idle_policy=idle_policy,
        allocate_ram=pinner.allocate,
    )
