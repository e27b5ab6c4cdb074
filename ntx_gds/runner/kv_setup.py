"""Makes the KV cache that a plan describes."""

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.offloaded import OffloadedKV
from ntx_gds.kvcache.pages import PagePool
from ntx_gds.kvcache.recurrent_state import RecurrentStates
from ntx_gds.kvcache.storage import KVStorage, ResidentKV
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.buffers import RunnerBuffers
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.plan import Plan
from ntx_gds.report import Reporter
from ntx_gds.runner.pool import VramPool


def make_page_pool(model: Decoder, capacity: Capacity) -> PagePool:
    is_recurrent = bool(model.recurrent_blocks)
    return PagePool(
        capacity.pages,
        slots=capacity.sequences if is_recurrent else 0,
        records=capacity.tree_nodes if is_recurrent else 0,
        windows=capacity.windows,
        max_rows=capacity.rows,
    )


def make_kv_storage(
    model: Decoder,
    backend: Backend,
    plan: Plan,
    *,
    ops: Ops,
    pool: VramPool,
    buffers: RunnerBuffers,
    indices: Staging,
    reporter: Reporter,
) -> KVStorage:
    """Returns the storage of the pages, in the pool or in RAM, with any recurrent states."""
    states = None
    if buffers.recurrent:
        states = RecurrentStates(backend, ops, buffers.recurrent, indices)

    layout = plan.layout
    num_pages = plan.capacity.pages
    if plan.capacity.kv_in_ram:
        return OffloadedKV(
            backend,
            model,
            layout,
            states,
            pool=pool.memory,
            reserve=pool.reserve,
            num_pages=num_pages,
            reporter=reporter,
        )
    return ResidentKV(
        backend,
        ops,
        model,
        layout,
        states,
        pages=pool.memory.view(0, (num_pages, layout.page_bytes)),
        reserve=pool.reserve,
        indices=indices,
    )
