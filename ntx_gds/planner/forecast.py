"""Forecasts the decode rate of a plan. A pass takes about as long as its slowest link."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend import links
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import IOChoice, IOPath
from ntx_gds.models.decoder import Decoder
from ntx_gds.native.library import supported_instruction_sets
from ntx_gds.planner import cpu_passes
from ntx_gds.planner.plan import Plan
from ntx_gds.planner.tree_shape import DEFAULT_TREE_NODES, DRAFT_MODEL_TREE, SELF_DRAFT_TREE
from ntx_gds.weights.experts.eviction import expected_distinct_experts
from ntx_gds.weights.units import Unit

# It returns the seconds that a pass of so many rows takes under a plan.
PassTimer = Callable[[Plan, float], float]

_DISK_PROBE_S = 3.0
# A MoE's forecast rests on an assumed hit rate, which a longer probe would not improve.
_MOE_DISK_PROBE_S = 1.0
_UNUSED_DISK_PROBE_S = 0.2

_HOST_S_PER_TREE_LEVEL = 1e-3
# Where no draft is named, assume one of this share of the model: a 1B for a 70B, with its KV cache
# and scratch.
_ASSUMED_DRAFT_SHARE = 1 / 30
# A tree of DEFAULT_TREE_NODES yields so many tokens a pass, as docs/drafts.md has measured.
_SEPARATE_DRAFT_TOKENS = 7.5
_SELF_DRAFT_TOKENS = 9.7

# Assume a power law by which a quarter of the experts get three quarters of the selections.
_ROUTING_SKEW = math.log(0.75, 0.25)


@dataclass(frozen=True)
class DraftForecast:
    """Projects speculative decoding. `plan --json` prints these fields by name."""

    tokens_per_pass: float  # This is assumed, not measured.
    cycle_s: float  # A cycle drafts one tree and verifies it.
    decode_tok_s: float


@dataclass(frozen=True)
class CpuForecast:
    """Projects the share of the CPU's cores. `plan --json` prints these fields by name."""

    threads: int
    instruction_set: str
    weight_type: str  # The rates were measured on this type, which most of the weights have.
    gb_s: float  # This is the rate of the cores alone.
    joint_gb_s: float  # This is the rate of the cores and PCIe together.
    cpu_bytes: int  # The cores take so many for one token, while the KV cache is empty.


@dataclass(frozen=True)
class Forecast:
    """Projects the speed of decoding. `plan --json` prints these fields by name.

    Attributes:
        pass_s: What each of disk, pcie and compute would take alone, for one token. PCIe's
            time is for what the cores leave to it, and they finish no later.
        decode_tok_s: The rate at one token a pass, while the KV cache is empty.
        full_context_tok_s: The rate once the KV cache is full, and so holds no weights.
        expert_hit_rate: The assumed share of expert selections that hit in VRAM.
        cpu: The cores' share, or None if they take part in no pass.
    """

    io_path: IOPath
    disk_gb_s: float
    pcie_gb_s: float
    pass_s: dict[str, float]
    bottleneck: str
    decode_tok_s: float
    full_context_tok_s: float
    draft: DraftForecast
    expert_hit_rate: float | None
    cpu: CpuForecast | None


def forecast(
    model: Decoder, draft: Decoder | None, backend: Backend, plan: Plan, io: IOChoice
) -> Forecast:
    """Measures the machine for a few seconds, and projects the plan's rates."""
    rates = _MachineRates(model, backend, plan, io)
    draft_forecast = _forecast_draft(model, draft, plan, rates)

    compute_s = rates.compute_s(model, 1)
    empty_cache_s = rates.resource_s(plan, 1, compute_s, floor=0)
    full_cache_s = rates.resource_s(plan, 1, compute_s, floor=plan.kv_bytes)
    return Forecast(
        io_path=rates.io_path,
        disk_gb_s=rates.disk_gb_s,
        pcie_gb_s=rates.pcie_gb_s,
        pass_s=empty_cache_s,
        bottleneck=max(empty_cache_s, key=lambda resource: empty_cache_s[resource]),
        decode_tok_s=1 / _overlapped_s(plan, empty_cache_s),
        full_context_tok_s=1 / _overlapped_s(plan, full_cache_s),
        draft=draft_forecast,
        expert_hit_rate=_hit_rate(plan.experts.share("vram", 0)) if model.expert_layers else None,
        cpu=_forecast_cpu(backend, plan, rates),
    )


def pass_timer(model: Decoder, backend: Backend, largest: Plan, io: IOChoice) -> PassTimer:
    """Measures the machine once, for timing any plan that streams no more than `largest`."""
    rates = _MachineRates(model, backend, largest, io)
    one_row_s = rates.compute_s(model, 1)
    many_rows_s = rates.compute_s(model, DEFAULT_TREE_NODES)
    extra_row_s = max(many_rows_s - one_row_s, 0) / (DEFAULT_TREE_NODES - 1)

    def pass_s(plan: Plan, num_rows: float) -> float:
        compute_s = one_row_s + (num_rows - 1) * extra_row_s
        floor = plan.max_floor if num_rows > FEW_ROWS else plan.kv_bytes
        return _overlapped_s(plan, rates.resource_s(plan, num_rows, compute_s, floor=floor))

    return pass_s


class _PassBytes(NamedTuple):
    """Counts what one pass needs from outside VRAM."""

    disk: float
    pcie: float  # All of this crosses PCIe if the cores take nothing.
    shareable: float  # The cores may take this part of `pcie`.


class _MachineRates:
    """Measures the disk, PCIe, the cores and the device, before any weights are loaded."""

    def __init__(self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice) -> None:
        if not plan.weight_bytes_at(plan.max_floor)["disk"]:
            probe_s = _UNUSED_DISK_PROBE_S
        elif model.expert_layers:
            probe_s = _MOE_DISK_PROBE_S
        else:
            probe_s = _DISK_PROBE_S
        self._model = model
        self._backend = backend
        self.cpu_weight_type = _main_streamed_type(model)
        self.disk_gb_s, self.io_path = links.disk_to_device_gb_s(
            backend, model.file.shards, io, probe_s, plan.mirrors
        )
        self.pcie_gb_s = links.ram_gb_s(backend)
        self._matmul_s = backend.pass_estimator(plan.vram_budget)

    @cached_property
    def cpu(self) -> links.CpuRates:
        """Measures the cores, once a pass is met in which they take part."""
        return links.cpu_rates(self._backend, self.cpu_weight_type)

    def compute_s(self, model: Decoder, num_rows: int) -> float:
        """Returns the time of a pass's matrix products, for the model or for its draft."""
        dense_s = self._matmul_s(_matrices([*model.units, model.head]), num_rows)
        moe = model.moe_config
        if moe is None:
            return dense_s

        # Each layer's selected experts count as one tall matrix, with their mean number of rows.
        num_selected = expected_distinct_experts(moe.n_expert, moe.router.top_k, num_rows)
        rows_per_expert = round(num_rows * moe.router.top_k / num_selected)
        tall_matrices = []
        for matrix in _matrices([stack.unit(0) for stack in model.expert_layers]):
            out_features, in_features = matrix.shape
            tall_matrices.append(matrix._replace(shape=(num_selected * out_features, in_features)))
        return dense_s + self._matmul_s(tall_matrices, rows_per_expert)

    def resource_s(
        self,
        plan: Plan,
        num_rows: float,
        compute_s: float,
        *,
        floor: int,
        displaced_bytes: float = 0,
    ) -> dict[str, float]:
        """Returns what each of disk, pcie and compute would take alone, in one pass.

        The pool's floor is at `floor`. `displaced_bytes` of resident weights stream as well, from
        the slowest tier that is in use.
        """
        nbytes = self._pass_bytes(plan, num_rows, floor, displaced_bytes)
        return {
            "disk": nbytes.disk / self.disk_gb_s / 1e9,
            "pcie": self._pcie_s(nbytes),
            "compute": compute_s,
        }

    def cpu_bytes(self, plan: Plan, num_rows: float, floor: int) -> float:
        """Returns how much of a pass's weights the cores take."""
        return self._cpu_share(self._pass_bytes(plan, num_rows, floor, displaced_bytes=0))

    def _pass_bytes(
        self, plan: Plan, num_rows: float, floor: int, displaced_bytes: float
    ) -> _PassBytes:
        streamed = plan.placement.bytes_at(floor)
        vram_miss_bytes, ram_miss_bytes = _expert_miss_bytes(self._model, plan, num_rows, floor)
        from_ram = streamed["ram"] + vram_miss_bytes - ram_miss_bytes
        from_ram += plan.kv_ram_bytes  # An offloaded KV cache counts as full.
        from_disk = streamed["disk"] + ram_miss_bytes

        shareable_bytes = 0.0
        if num_rows <= cpu_passes.unit_rows(plan, self._backend, floor):
            shareable_bytes += streamed["ram"]
        if num_rows <= cpu_passes.expert_rows(plan, self._backend, floor):
            shareable_bytes += vram_miss_bytes - ram_miss_bytes  # They take none from disk.
        return _PassBytes(
            disk=from_disk + displaced_bytes if from_disk else 0,
            pcie=from_ram + from_disk + displaced_bytes,  # Reads from disk cross PCIe too.
            shareable=shareable_bytes,
        )

    def _cpu_share(self, nbytes: _PassBytes) -> float:
        """Returns the bytes with which the cores end together with PCIe, or as near as they can.

        They take none if the two together are no faster than PCIe alone.
        """
        if not nbytes.shareable or self.cpu.joint_gb_s <= self.pcie_gb_s:
            return 0.0
        even_bytes = nbytes.pcie * self.cpu.beside_pcie_gb_s / self.cpu.joint_gb_s
        return min(even_bytes, nbytes.shareable)

    def _pcie_s(self, nbytes: _PassBytes) -> float:
        """Returns the time that PCIe runs beside the cores, plus the time that it goes on alone."""
        cpu_bytes = self._cpu_share(nbytes)
        if not cpu_bytes:
            return nbytes.pcie / self.pcie_gb_s / 1e9
        together_s = cpu_bytes / self.cpu.beside_pcie_gb_s / 1e9
        bytes_left = nbytes.pcie - together_s * self.cpu.joint_gb_s * 1e9
        return together_s + bytes_left / self.pcie_gb_s / 1e9


def _forecast_cpu(backend: Backend, plan: Plan, rates: _MachineRates) -> CpuForecast | None:
    takes_part = any(
        cpu_passes.unit_rows(plan, backend, floor) or cpu_passes.expert_rows(plan, backend, floor)
        for floor in (0, plan.kv_bytes)
    )
    if not takes_part:
        return None
    return CpuForecast(
        threads=len(backend.worker_cpus),
        instruction_set=supported_instruction_sets()[0].value,
        weight_type=rates.cpu_weight_type.name,
        gb_s=rates.cpu.alone_gb_s,
        joint_gb_s=rates.cpu.joint_gb_s,
        cpu_bytes=round(rates.cpu_bytes(plan, 1, floor=0)),
    )


def _forecast_draft(
    model: Decoder, draft: Decoder | None, plan: Plan, rates: _MachineRates
) -> DraftForecast:
    """Projects the plan's own draft, or else a typical small model of the same family."""
    is_self_draft = plan.placement.self_draft_bytes > 0
    num_nodes = plan.capacity.tree_nodes if plan.draft or is_self_draft else DEFAULT_TREE_NODES
    tree = SELF_DRAFT_TREE if is_self_draft else DRAFT_MODEL_TREE
    full_tree_tokens = _SELF_DRAFT_TOKENS if is_self_draft else _SEPARATE_DRAFT_TOKENS
    # Assume that the accepted tokens grow with the logarithm of the tree's size.
    log_nodes = (num_nodes - 1).bit_length()
    log_full_nodes = (DEFAULT_TREE_NODES - 1).bit_length()
    tokens_per_pass = 1 + (full_tree_tokens - 1) * log_nodes / log_full_nodes

    depth, width = tree.depth_and_width(num_nodes)
    level_s = rates.compute_s(draft or model, width)
    displaced_bytes = 0.0
    if not (draft or is_self_draft):
        level_s *= _ASSUMED_DRAFT_SHARE
        # The plan has no room for that draft, so it would displace weights.
        if plan.streams_units_at(0):
            displaced_bytes = _ASSUMED_DRAFT_SHARE * plan.placement.total_bytes
    draft_s = depth * (level_s + _HOST_S_PER_TREE_LEVEL)

    verify_s = rates.resource_s(
        plan,
        num_nodes,
        rates.compute_s(model, num_nodes),
        floor=0,
        displaced_bytes=displaced_bytes,
    )
    cycle_s = draft_s + _overlapped_s(plan, verify_s)
    return DraftForecast(tokens_per_pass, cycle_s, decode_tok_s=tokens_per_pass / cycle_s)


def _overlapped_s(plan: Plan, resource_s: dict[str, float]) -> float:
    """Returns the time of a pass, given how far its transfers and its compute can overlap."""
    if not plan.placement.overlaps_loads:  # A unit cannot load while another is in use.
        return sum(resource_s.values())
    if plan.experts.pools:  # An expert cannot load before its router has run.
        return max(resource_s["disk"], resource_s["pcie"]) + resource_s["compute"]
    return max(resource_s.values())


def _expert_miss_bytes(
    model: Decoder, plan: Plan, num_rows: float, floor: int
) -> tuple[float, float]:
    """Returns the bytes of experts that a pass misses in VRAM, and of those also missed in RAM."""
    moe = model.moe_config
    if moe is None:
        return 0.0, 0.0
    total_bytes = sum(stack.n_expert * stack.expert_bytes for stack in model.expert_layers)
    selections_per_expert = num_rows * moe.router.top_k / moe.n_expert

    def miss_bytes(uncached_share: float) -> float:
        miss_rate = 1 - _hit_rate(1 - uncached_share)
        # A pass reads each expert at most once.
        return total_bytes * min(uncached_share, selections_per_expert * miss_rate)

    outside_vram = 1 - plan.experts.share("vram", floor)
    return miss_bytes(outside_vram), miss_bytes(plan.experts.share("disk", floor))


def _hit_rate(cached_share: float) -> float:
    return math.pow(cached_share, _ROUTING_SKEW)


def _main_streamed_type(model: Decoder) -> Type:
    """Returns the type with the most bytes among a MoE's experts, or a dense model's layers."""
    units = [stack.unit(0) for stack in model.expert_layers] or model.units
    nbytes: Counter[Type] = Counter()
    for matrix in _matrices(units):
        nbytes[matrix.type] += matrix.nbytes
    return max(nbytes, key=nbytes.__getitem__)


def _matrices(units: Sequence[Unit]) -> list[Tensor]:
    """Returns the units' tensors without the vectors, each flattened to two axes."""
    matrices = []
    for unit in units:
        for tensor in unit.tensors().values():
            if len(tensor.shape) > 1 and tensor.type != Type.I32:
                out_features = math.prod(tensor.shape[:-1])
                matrices.append(tensor._replace(shape=(out_features, tensor.shape[-1])))
    return matrices
