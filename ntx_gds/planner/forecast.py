"""The decode rate to expect from a plan: a pass takes as long as its slowest link."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ntx_gds.backend import links
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import IOChoice, IOPath
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.plan import Plan
from ntx_gds.planner.tree_shape import MODEL_NODES, SELF, SEPARATE
from ntx_gds.weights.experts.eviction import experts_touched
from ntx_gds.weights.placement import STREAMED, Placement, Tier
from ntx_gds.weights.units import Unit

_DISK_PROBE_S = 3.0
_MIXTURE_PROBE_S = (
    1.0  # its forecast rests on an assumed hit rate, which a longer probe would not improve
)
_LEVEL_HOST_S = 1e-3
_ASSUMED_DRAFT_SHARE = (
    1 / 30
)  # of the model, where no draft is named: a 1B for a 70B, with its cache and scratch
# After the measurements in docs/drafts.md. A tree of any other size is taken to earn by its logarithm.
_SEPARATE_TOKENS, _SELF_TOKENS = 7.5, 9.7
_SKEW = math.log(
    0.75, 0.25
)  # a power law by which a quarter of the experts get three quarters of the picks


@dataclass(frozen=True)
class DraftForecast:
    tokens_per_pass: float  # assumed
    cycle_s: float
    decode_tok_s: float


@dataclass(frozen=True)
class Forecast:
    io_path: IOPath
    disk_gb_s: float
    pcie_gb_s: float
    pass_s: dict[str, float]  # what each of disk, pcie and compute would take alone
    bottleneck: str
    decode_tok_s: float  # at one token a pass, with the KV cache empty
    full_context_tok_s: float
    draft: DraftForecast
    expert_hit_rate: float | None  # assumed


class _Rates:
    """Measured before anything is loaded."""

    def __init__(self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice) -> None:
        probe_s = (
            (_MIXTURE_PROBE_S if model.expert_layers else _DISK_PROBE_S)
            if plan.weight_bytes["disk"]
            else 0.2
        )
        self.disk_gb_s, self.io_path = links.disk_to_device_gb_s(
            backend, model.file.shards, io, probe_s, plan.mirrors
        )
        self._model, self.pcie_gb_s = model, links.ram_gb_s(backend)
        self._estimate = backend.pass_estimator(plan.vram_budget, plan.spare_bytes)

    def compute_s(self, model: Decoder, rows: int) -> float:
        seconds = self._estimate(_matrices([*model.units, model.head]), rows)
        if not (experts := model.moe_config):
            return seconds
        touched = experts_touched(experts.n_expert, experts.router.top_k, rows)
        one_each = _matrices([stack.unit(0) for stack in model.expert_layers])
        matrices = [
            each._replace(shape=(touched * each.shape[0], each.shape[1])) for each in one_each
        ]
        return seconds + self._estimate(matrices, round(rows * experts.router.top_k / touched))

    def link_s(
        self, plan: Plan, rows: float, compute_s: float, lent: int = 0, displaced: float = 0
    ) -> dict[str, float]:
        (past_vram, past_ram), streamed = (
            _missed_bytes(self._model, plan, rows),
            _after_loans(plan.placement, lent),
        )
        ram, disk = streamed["ram"] + past_vram - past_ram, streamed["disk"] + past_ram
        ram += plan.kv_ram_bytes  # as if it were full
        return {
            "disk": (disk and disk + displaced) / self.disk_gb_s / 1e9,
            "pcie": (ram + disk + displaced)
            / self.pcie_gb_s
            / 1e9,  # what comes from disk crosses PCIe too
            "compute": compute_s,
        }


def _after_loans(placement: Placement, lent: int) -> dict[Tier, int]:
    """What each link still carries. The units that fill a ring at the start of a pass borrow nothing."""
    streamed = {}
    for tier in reversed(STREAMED):
        borrowed = min(
            lent,
            max(placement.bytes_in[tier] - placement.slots * placement.slot_bytes.get(tier, 0), 0),
        )
        streamed[tier], lent = placement.bytes_in[tier] - borrowed, lent - borrowed
    return streamed


def _missed_bytes(model: Decoder, plan: Plan, rows: float) -> tuple[float, float]:
    """Of the experts that a pass does not find in VRAM, and of those that are not in RAM either."""
    if not (experts := model.moe_config):
        return 0.0, 0.0
    total, picked = (
        sum(s.experts * s.expert_bytes for s in model.expert_layers),
        rows * experts.router.top_k / experts.n_expert,
    )
    past_vram, past_ram = (
        total * min(absent, picked * (1 - (1 - absent) ** _SKEW))
        for absent in (1 - plan.experts.share("vram"), plan.experts.share("disk"))
    )
    return past_vram, past_ram


def _total(plan: Plan, seconds: dict[str, float]) -> float:
    """With one slot, a unit cannot load while another is in use. An expert cannot load before its router has run."""
    if plan.placement.slots == 1:
        return sum(seconds.values())
    if plan.experts.pools:
        return max(seconds["disk"], seconds["pcie"]) + seconds["compute"]
    return max(seconds.values())


def pass_timer(
    model: Decoder, backend: Backend, largest: Plan, io: IOChoice
) -> Callable[[Plan, float], float]:
    """The seconds of a pass of so many rows, under any plan that streams no more than `largest`."""
    rates = _Rates(model, backend, largest, io)
    one, many = (rates.compute_s(model, rows) for rows in (1, MODEL_NODES))
    row_s = max(many - one, 0) / (MODEL_NODES - 1)
    return lambda plan, rows: _total(plan, rates.link_s(plan, rows, one + (rows - 1) * row_s))


def forecast(
    model: Decoder, draft: Decoder | None, backend: Backend, plan: Plan, io: IOChoice
) -> Forecast:
    held, rates = plan.placement.bytes_in, _Rates(model, backend, plan, io)
    nodes = plan.capacity.tree_nodes if plan.draft or plan.placement.copy_bytes else MODEL_NODES
    style, tokens = (
        (SELF, _SELF_TOKENS) if plan.placement.copy_bytes else (SEPARATE, _SEPARATE_TOKENS)
    )
    tokens = 1 + (tokens - 1) * (nodes - 1).bit_length() / (MODEL_NODES - 1).bit_length()
    share = 1 if draft or plan.placement.copy_bytes else _ASSUMED_DRAFT_SHARE
    displaced = share * sum(held.values()) if share < 1 and plan.placement.slots else 0
    levels, n_embd = style.shape(nodes)
    draft_s = levels * (share * rates.compute_s(draft or model, n_embd) + _LEVEL_HOST_S)
    lent, one_s = plan.idle_scratch_bytes + plan.kv_bytes, rates.compute_s(model, 1)
    cycle_s = draft_s + _total(
        plan, rates.link_s(plan, nodes, rates.compute_s(model, nodes), lent, displaced)
    )
    pass_s, full_s = (
        rates.link_s(plan, 1, one_s, nbytes) for nbytes in (lent, plan.idle_scratch_bytes)
    )
    bottleneck, drafted = (
        max(pass_s, key=pass_s.__getitem__),
        DraftForecast(tokens, cycle_s, tokens / cycle_s),
    )
    hit_rate = plan.experts.share("vram") ** _SKEW if model.expert_layers else None
    tok_s = 1 / _total(plan, pass_s), 1 / _total(plan, full_s)
    return Forecast(
        rates.io_path,
        rates.disk_gb_s,
        rates.pcie_gb_s,
        pass_s,
        bottleneck,
        *tok_s,
        drafted,
        hit_rate,
    )


def _matrices(units: Sequence[Unit]) -> list[Tensor]:
    tensors = (
        tensor for unit in units for tensor in unit.tensors().values() if len(tensor.shape) > 1
    )
    return [
        tensor._replace(shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
        for tensor in tensors
    ]
