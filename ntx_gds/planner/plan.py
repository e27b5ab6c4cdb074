"""Divides the memory budgets among the KV cache, scratch and weights, before anything is allocated."""

from dataclasses import dataclass, replace
from typing import Literal

from ntx_gds.backend.arena import Layout, arena_bytes
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import FEW_ROWS, PAGE_SIZE
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import available_ram
from ntx_gds.io.mirrored_reader import Copy
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.buffers import kv_layout, scratch_layout, state_layout
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import GIB, MIB, ceil_div, format_size
from ntx_gds.weights.experts.placement import ExpertPlacement, least_expert_vram, place_experts
from ntx_gds.weights.placement import TIERS, Placement, Tier, least_vram, place
from ntx_gds.weights.self_draft import copy_bytes
from ntx_gds.weights.split import place_split

MIN_CHECKPOINTS = 4  # recurrent states in RAM, where sequences share a cache
_PROCESS_BYTES = 5 * GIB // 4  # left out of the automatic RAM budget, with a twentieth of the rest
_DRAFT_CHUNK_ROWS = (
    64  # keeps its scratch small, and spares it the half second that cuBLAS takes to start
)
_LARGEST_COPY_SHARE = (
    0.75  # larger copies push out over four times the bytes that would otherwise be streamed
)


@dataclass(frozen=True)
class Plan:
    capacity: Capacity
    chunk_rows: int
    buffers: Layout
    placement: Placement  # of all but the experts
    experts: ExpertPlacement
    embedding_in_ram: bool
    vram_budget: int
    ram_budget: int
    kv_bytes: int
    scratch_bytes: int
    overhead_bytes: int
    state_bytes: int  # of recurrent layers
    idle_scratch_bytes: int  # in a pass of few rows
    kv_ram_bytes: int = 0
    draft: "Plan | None" = None  # of a separate draft model
    mirrors: tuple[Copy, ...] = ()  # that share the reads, the original included
    warm_start: bool = False  # experts' use counts carry over between runs

    @property
    def draft_bytes(self) -> int:
        return self.draft.vram_bytes if self.draft else 0

    @property
    def vram_bytes(self) -> int:
        weights = self.placement.device_bytes + self.experts.device_bytes
        return (
            weights
            + self.kv_bytes
            + self.state_bytes
            + self.scratch_bytes
            + self.overhead_bytes
            + self.draft_bytes
        )

    @property
    def ram_bytes(self) -> int:
        """For the KV cache and the weights, apart from the embeddings."""
        return self.placement.bytes_in["ram"] + self.experts.ram_bytes + self.kv_ram_bytes

    @property
    def weight_bytes(self) -> dict[Tier, int]:
        return {tier: self.placement.bytes_in[tier] + self.experts.bytes_in(tier) for tier in TIERS}

    @property
    def is_resident(self) -> bool:
        return not (self.weight_bytes["ram"] or self.weight_bytes["disk"])

    @property
    def spare_bytes(self) -> int:
        return self.vram_budget - self.vram_bytes


def make_plan(
    model: Decoder,
    backend: Backend,
    capacity: Capacity,
    vram: int | None,
    ram: int | None,
    draft: Decoder | Literal["self"] | None = None,
) -> Plan:
    """A budget of None is sized from what is free."""
    if draft == "self" and model.expert_layers:
        raise NtxError(
            "--draft self cannot copy a mixture's experts. Use --draft lookup, a small model, or none."
        )
    if capacity.kv_in_ram and (draft == "self" or model.mtp or model.recurrent):
        raise NtxError(
            "With recurrent layers, --draft self or --draft mtp, the KV cache must be in VRAM."
        )
    whole, in_vram = (
        _resident(model, backend, capacity, backend.chunk_rows),
        replace(capacity, kv_in_ram=False),
    )
    draft_plan = (
        _resident(draft, backend, in_vram, _DRAFT_CHUNK_ROWS)
        if isinstance(draft, Decoder)
        else None
    )
    kv_ram_bytes = (
        capacity.kv_in_ram * model.layers * capacity.pages * PAGE_SIZE * model.dims.kv_slot_bytes
    )
    whole = replace(
        whole, overhead_bytes=backend.overhead_bytes(), kv_ram_bytes=kv_ram_bytes, draft=draft_plan
    )
    reserved = whole.vram_bytes - whole.placement.device_bytes - whole.experts.device_bytes

    vram_budget = backend.automatic_budget() if vram is None else vram
    ram_free = max(available_ram() - backend.shares_ram * min(vram_budget, whole.vram_bytes), 0)
    ram_budget = max(ram_free - _PROCESS_BYTES, 0) * 19 // 20 if ram is None else ram
    # A draft looks up embeddings at every level, which must not queue behind the model's reads.
    set_aside = draft.embedding.nbytes if isinstance(draft, Decoder) else 0
    set_aside += 0 if capacity.shared_pages is None else MIN_CHECKPOINTS * model.state_bytes
    ram_left = max(ram_budget - set_aside, 0) - kv_ram_bytes
    if ram_left < 0:
        raise NtxError(
            f"The KV cache needs {format_size(kv_ram_bytes)} of RAM. Raise --ram, or lower --max-seqs."
        )

    # A token needs all of the other weights and few of the experts, so those get only what is left.
    for_experts = least_expert_vram(model.expert_layers, backend.footprint)
    placement = _place(
        model, backend, vram_budget - reserved - for_experts, ram_left, with_copies=draft == "self"
    )
    if placement is None:
        sizes = [unit.nbytes for unit in model.units]
        least = (
            reserved
            + for_experts
            + least_vram(sizes, model.fixed_bytes, ram_left, backend.footprint)
        )
        raise NtxError(_too_small(vram, vram_budget, least, whole))
    rooms = vram_budget - reserved - placement.device_bytes, ram_left - placement.bytes_in["ram"]
    experts = place_experts(model.expert_layers, *rooms, backend.footprint)
    plan = replace(
        whole, placement=placement, experts=experts, vram_budget=vram_budget, ram_budget=ram_budget
    )
    spare_ram = min(ram_left + kv_ram_bytes, ram_free) - plan.ram_bytes
    plan = replace(plan, embedding_in_ram=model.embedding.nbytes <= spare_ram)
    _check_free("--vram", plan.vram_bytes, backend.free_bytes())
    _check_free("--ram", plan.ram_bytes, ram_free)
    return plan


def _resident(model: Decoder, backend: Backend, capacity: Capacity, most_rows: int) -> Plan:
    """With everything in VRAM, and a budget of just that."""
    backend.check_weights(
        tensor for unit in (*model.units, *model.fixed) for tensor in unit.tensors().values()
    )
    chunk_rows = min(most_rows, capacity.rows)
    kv, states = kv_layout(model, capacity), state_layout(model, capacity)
    buffers = {**kv, **states, **scratch_layout(model, capacity, chunk_rows)}
    kv_bytes = arena_bytes(backend, kv)
    state_bytes = arena_bytes(backend, {**kv, **states}) - kv_bytes
    workspace_bytes, few_bytes = (
        backend.workspace_bytes(model.dims, min(chunk_rows, n)) for n in (most_rows, FEW_ROWS)
    )
    scratch_bytes = arena_bytes(backend, buffers) - kv_bytes - state_bytes + workspace_bytes
    idle_bytes = workspace_bytes - few_bytes + 4 * (capacity.rows - 1) * model.dims.n_embd
    placement = _place(model, backend, 1 << 62, 0, with_copies=False)
    assert placement
    experts = place_experts(model.expert_layers, 1 << 62, 0, backend.footprint)
    budget = placement.device_bytes + experts.device_bytes + kv_bytes + state_bytes + scratch_bytes
    sizes = kv_bytes, scratch_bytes, 0, state_bytes, idle_bytes
    return Plan(capacity, chunk_rows, buffers, placement, experts, True, budget, 0, *sizes)


def _place(
    model: Decoder, backend: Backend, room: int, ram: int, *, with_copies: bool
) -> Placement | None:
    """A model that drafts for itself needs whole units: as copies, or else as resident layers."""
    if not with_copies:
        return place_split(model.units, model.fixed_bytes, room, ram, backend.footprint)
    sizes, copies = (
        [unit.nbytes for unit in model.units],
        [copy_bytes(unit) for unit in model.units],
    )
    limits = sizes, model.fixed_bytes, room, ram, backend.footprint
    worthwhile = sum(copies) <= _LARGEST_COPY_SHARE * sum(sizes)
    return (place(*limits, copies) if worthwhile else None) or place(*limits)


def _too_small(asked: int | None, budget: int, least: int, plan: Plan) -> str:
    needs = (
        f"At a context of {plan.capacity.context} this model needs {ceil_div(least, MIB)}MiB, "
        f"of which the KV cache takes {format_size(plan.kv_bytes)}"
        f"{f', recurrent states {format_size(plan.state_bytes)}' if plan.state_bytes else ''}"
        f"{f' and the draft, which must be resident, {format_size(plan.draft_bytes)}' if plan.draft else ''}."
    )
    lower = "lower -c or pick a smaller draft" if plan.draft else "lower -c"
    if asked is None:
        return f"Only {format_size(max(budget, 0))} of device memory is free. {needs} Free some memory, or {lower}."
    return f"--vram {format_size(asked)} is too small. {needs} Use --vram {ceil_div(least, MIB)}MiB, or {lower}."


def _check_free(option: str, needed: int, free: int) -> None:
    if needed > free:
        raise NtxError(
            f"With this {option} the model would take {format_size(needed)}, but only {format_size(free)} is free. "
            f"Lower {option}, or leave it out."
        )
