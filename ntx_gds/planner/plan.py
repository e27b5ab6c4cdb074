"""Divides VRAM and RAM among the KV cache, scratch and weights, before anything is allocated."""

from dataclasses import dataclass, replace
from typing import Literal

from ntx_gds.backend.arena import Arena, measure
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import FEW_ROWS, PAGE_SIZE
from ntx_gds.errors import NtxError
from ntx_gds.io.mirrored_reader import MirrorCopy
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.budgets import Budgets, choose_budgets
from ntx_gds.planner.buffers import declare_buffers, declare_kv, declare_recurrent
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import MIB, ceil_div, format_size
from ntx_gds.weights.experts.placement import ExpertPlacement, min_expert_vram, place_experts
from ntx_gds.weights.placement import TIERS, Placement, Tier, min_vram, place
from ntx_gds.weights.self_draft import self_draft_bytes
from ntx_gds.weights.split import place_split

# Where sequences share a KV cache, RAM is set aside for so many recurrent-state checkpoints.
MIN_CHECKPOINTS = 4

# This keeps a draft's scratch small, and spares it the half second that cuBLAS takes to start.
_DRAFT_CHUNK_ROWS = 64

# Self-draft copies that are larger than this share of the weights would push out over four times
# the bytes that are otherwise streamed.
_MAX_COPY_SHARE = 0.75

_UNLIMITED_BYTES = 1 << 62


@dataclass(frozen=True)
class Plan:
    """Says where everything of one model goes, and how large it is.

    Attributes:
        chunk_rows: The most rows that one op takes. A larger batch runs in chunks.
        placement: The tiers of all weights but the routed experts.
        kv_bytes: The KV cache in VRAM.
        kv_ram_bytes: The KV cache in RAM, if it is offloaded.
        state_bytes: The recurrent states in VRAM.
        overhead_bytes: What the driver and libraries take of VRAM.
        idle_scratch_bytes: The scratch that a pass of few rows leaves idle.
        vram_left, ram_left: What the budgets leave to other programs, as in `Budgets`.
        draft: The plan of a separate draft model.
        mirrors: The copies of the model that share the reads, including the original.
        warm_start: The experts' use counts carry over between runs.
    """

    capacity: Capacity
    chunk_rows: int
    placement: Placement
    experts: ExpertPlacement
    embedding_in_ram: bool
    vram_budget: int
    ram_budget: int
    kv_bytes: int
    scratch_bytes: int
    overhead_bytes: int
    state_bytes: int
    idle_scratch_bytes: int
    kv_ram_bytes: int = 0
    vram_left: int = 0
    ram_left: int = 0
    draft: "Plan | None" = None
    mirrors: tuple[MirrorCopy, ...] = ()
    warm_start: bool = False

    @property
    def draft_bytes(self) -> int:
        return self.draft.vram_bytes if self.draft else 0

    @property
    def reserved_bytes(self) -> int:
        """Returns the VRAM that holds anything but this model's weights."""
        buffer_bytes = self.kv_bytes + self.state_bytes + self.scratch_bytes
        return buffer_bytes + self.overhead_bytes + self.draft_bytes

    @property
    def vram_bytes(self) -> int:
        return self.placement.device_bytes + self.experts.device_bytes + self.reserved_bytes

    @property
    def spare_bytes(self) -> int:
        """Returns the part of the VRAM budget that nothing takes."""
        return self.vram_budget - self.vram_bytes

    @property
    def ram_bytes(self) -> int:
        """Returns the RAM for the KV cache and the weights, without the embeddings."""
        return self.placement.bytes_in["ram"] + self.experts.ram_bytes + self.kv_ram_bytes

    @property
    def weight_bytes(self) -> dict[Tier, int]:
        """Returns the size of the weights in each tier, with the experts."""
        return {tier: self.placement.bytes_in[tier] + self.experts.bytes_in(tier) for tier in TIERS}

    @property
    def is_resident(self) -> bool:
        """Says whether all weights stay in VRAM, including every expert."""
        weight_bytes = self.weight_bytes
        return not (weight_bytes["ram"] or weight_bytes["disk"])

    @property
    def streams_units(self) -> bool:
        """Says whether every pass streams some units through a ring.

        Routed experts do not count. A MoE that keeps only experts outside VRAM is not resident,
        and yet streams no units.
        """
        return self.placement.num_slots > 0


def make_plan(
    model: Decoder,
    backend: Backend,
    capacity: Capacity,
    vram: int | None,
    ram: int | None,
    draft: Decoder | Literal["self"] | None = None,
) -> Plan:
    """Fits the model into `vram` and `ram` bytes. A budget of None is sized from what is free.

    Raises NtxError, with a remedy, if the model cannot fit.
    """
    _check_supported(model, capacity, draft)
    resident = _resident_plan(model, backend, capacity, backend.chunk_rows)
    draft_plan = None
    if isinstance(draft, Decoder):
        draft_capacity = replace(capacity, kv_in_ram=False)
        draft_plan = _resident_plan(draft, backend, draft_capacity, _DRAFT_CHUNK_ROWS)
    kv_ram_bytes = 0
    if capacity.kv_in_ram:
        kv_ram_bytes = model.n_layer * capacity.pages * PAGE_SIZE * model.dims.kv_slot_bytes
    resident = replace(
        resident,
        overhead_bytes=backend.overhead_bytes(),
        kv_ram_bytes=kv_ram_bytes,
        draft=draft_plan,
    )

    set_aside_bytes = _ram_set_aside(model, capacity, draft)
    budgets = choose_budgets(
        backend,
        vram,
        ram,
        resident_bytes=resident.vram_bytes,
        host_bytes=set_aside_bytes + kv_ram_bytes + model.embedding.nbytes,
    )
    usable_ram = max(budgets.ram - set_aside_bytes, 0)
    if kv_ram_bytes > usable_ram:
        raise NtxError(
            f"The KV cache needs {format_size(kv_ram_bytes)} of RAM. "
            "Raise --ram, or lower --max-seqs."
        )
    weight_vram = budgets.vram - resident.reserved_bytes
    weight_ram = usable_ram - kv_ram_bytes

    # A token needs every unit but only a few experts, so the experts get what the units leave.
    expert_vram = min_expert_vram(model.expert_layers, backend.footprint)
    placement = _place_units(
        model, backend, weight_vram - expert_vram, weight_ram, self_draft=draft == "self"
    )
    if placement is None:
        unit_sizes = [unit.nbytes for unit in model.units]
        unit_vram = min_vram(unit_sizes, model.fixed_bytes, weight_ram, backend.footprint)
        needed = resident.reserved_bytes + expert_vram + unit_vram
        if vram is None and _may_take_more(backend, capacity, budgets, needed):
            return make_plan(model, backend, capacity, needed, budgets.ram, draft)
        raise _vram_too_small(resident, budgets, is_automatic=vram is None, needed=needed)
    experts = place_experts(
        model.expert_layers,
        vram=weight_vram - placement.device_bytes,
        ram=weight_ram - placement.bytes_in["ram"],
        footprint=backend.footprint,
    )

    plan = replace(
        resident,
        placement=placement,
        experts=experts,
        vram_budget=budgets.vram,
        ram_budget=budgets.ram,
        vram_left=budgets.vram_left,
        ram_left=budgets.ram_left,
    )
    spare_ram = min(usable_ram, budgets.free_ram) - plan.ram_bytes
    plan = replace(plan, embedding_in_ram=model.embedding.nbytes <= spare_ram)
    _check_free("--vram", plan.vram_bytes, budgets.free_vram)
    _check_free("--ram", plan.ram_bytes, budgets.free_ram)
    return plan


def _check_supported(
    model: Decoder, capacity: Capacity, draft: Decoder | Literal["self"] | None
) -> None:
    if draft == "self" and model.expert_layers:
        raise NtxError(
            "--draft self cannot copy a mixture's experts. "
            "Use --draft lookup, a small model, or none."
        )
    if capacity.kv_in_ram and (draft == "self" or model.mtp or model.recurrent_blocks):
        raise NtxError(
            "With recurrent layers, --draft self or --draft mtp, the KV cache must be in VRAM."
        )


def _resident_plan(
    model: Decoder, backend: Backend, capacity: Capacity, max_chunk_rows: int
) -> Plan:
    """Plans with all weights in VRAM, and with a budget of exactly what that takes."""
    for unit in model.units + model.fixed_units:
        backend.check_weights(unit.tensors().values())
    chunk_rows = min(max_chunk_rows, capacity.rows)

    def declare_kv_and_states(arena: Arena) -> None:
        declare_kv(arena, model, capacity)
        declare_recurrent(arena, model, capacity)

    # The buffers share one allocation, whose size is rounded up only once. So each share is the
    # difference between two measurements.
    kv_bytes = measure(backend, lambda arena: declare_kv(arena, model, capacity))
    kv_and_state_bytes = measure(backend, declare_kv_and_states)
    buffer_bytes = measure(
        backend, lambda arena: declare_buffers(arena, model, capacity, chunk_rows)
    )
    workspace_bytes = backend.workspace_bytes(model.dims, chunk_rows)

    # A decode pass leaves idle most of the workspace, and all but one float32 row of x.
    busy_workspace_bytes = backend.workspace_bytes(model.dims, min(chunk_rows, FEW_ROWS))
    idle_x_bytes = 4 * (capacity.rows - 1) * model.dims.n_embd

    placement = _place_units(model, backend, _UNLIMITED_BYTES, 0, self_draft=False)
    assert placement
    experts = place_experts(model.expert_layers, _UNLIMITED_BYTES, 0, backend.footprint)
    return Plan(
        capacity=capacity,
        chunk_rows=chunk_rows,
        placement=placement,
        experts=experts,
        embedding_in_ram=True,
        vram_budget=placement.device_bytes + experts.device_bytes + buffer_bytes + workspace_bytes,
        ram_budget=0,
        kv_bytes=kv_bytes,
        scratch_bytes=buffer_bytes - kv_and_state_bytes + workspace_bytes,
        overhead_bytes=0,
        state_bytes=kv_and_state_bytes - kv_bytes,
        idle_scratch_bytes=workspace_bytes - busy_workspace_bytes + idle_x_bytes,
    )


def _ram_set_aside(
    model: Decoder, capacity: Capacity, draft: Decoder | Literal["self"] | None
) -> int:
    """Returns the RAM that comes off the budget before the KV cache and the weights get any."""
    nbytes = 0
    if isinstance(draft, Decoder):
        # A draft looks up embeddings at every level, which must not queue behind the model's reads.
        nbytes += draft.embedding.nbytes
    if capacity.shared_pages is not None:
        nbytes += MIN_CHECKPOINTS * model.state_bytes
    return nbytes


def _place_units(
    model: Decoder, backend: Backend, vram: int, ram: int, *, self_draft: bool
) -> Placement | None:
    """Gives each unit a tier. Returns None if `vram` is too little."""
    if not self_draft:
        return place_split(model.units, model.fixed_bytes, vram, ram, backend.footprint)

    # A self-draft needs whole units in VRAM: 4-bit copies, or else only the resident layers.
    unit_sizes = [unit.nbytes for unit in model.units]
    copy_sizes = [self_draft_bytes(unit) for unit in model.units]
    if sum(copy_sizes) <= _MAX_COPY_SHARE * sum(unit_sizes):
        with_copies = place(unit_sizes, model.fixed_bytes, vram, ram, backend.footprint, copy_sizes)
        if with_copies is not None:
            return with_copies
    return place(unit_sizes, model.fixed_bytes, vram, ram, backend.footprint)


def _may_take_more(backend: Backend, capacity: Capacity, budgets: Budgets, needed: int) -> bool:
    """Tells whether an automatic budget may grow to `needed`, the least with which a model runs.

    In shared memory, a small machine or a large --ram leaves the device next to nothing, though
    much is free. A workload's extra pages and rows are no reason to grow.
    """
    has_extras = capacity.shared_pages or capacity.prefill_rows
    return backend.shares_ram and not has_extras and needed <= budgets.free_vram // 2


def _vram_too_small(plan: Plan, budgets: Budgets, *, is_automatic: bool, needed: int) -> NtxError:
    needed_mib = ceil_div(needed, MIB)
    needs = (
        f"At a context of {plan.capacity.context} this model needs {needed_mib}MiB, "
        f"of which the KV cache takes {format_size(plan.kv_bytes)}"
    )
    if plan.state_bytes:
        needs += f", recurrent states {format_size(plan.state_bytes)}"
    if plan.draft:
        needs += f" and the draft, which must be resident, {format_size(plan.draft_bytes)}"
    remedy = "lower -c or pick a smaller draft" if plan.draft else "lower -c"

    if not is_automatic:
        return NtxError(
            f"--vram {format_size(budgets.vram)} is too small. {needs}. "
            f"Use --vram {needed_mib}MiB, or {remedy}."
        )
    if needed <= budgets.free_vram:
        return NtxError(
            f"Only {format_size(max(budgets.vram, 0))} of device memory is free, beside what is "
            f"left for other programs. {needs}. "
            f"Free some memory, take more with --vram {needed_mib}MiB, or {remedy}."
        )
    return NtxError(
        f"Only {format_size(budgets.free_vram)} of device memory is free. {needs}. "
        f"Free some memory, or {remedy}."
    )


def _check_free(option: str, needed: int, free: int) -> None:
    if needed > free:
        raise NtxError(
            f"With this {option} the model would take {format_size(needed)}, "
            f"but only {format_size(free)} is free. Lower {option}, or leave it out."
        )
