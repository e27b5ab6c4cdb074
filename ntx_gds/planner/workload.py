"""Sizes the KV cache for many sequences.

Each page of it displaces weights, which then cross a link in every pass. A workload says how to
make that trade.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.forecast import PassTimer, pass_timer
from ntx_gds.planner.plan import Plan
from ntx_gds.sizes import ceil_div

MAX_SEQS = 4096

# In interactive use, further KV pages may slow a streamed pass by this share.
_MAX_SLOWDOWN = 0.1

# A batch job chooses among these numbers of sequences.
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_ENOUGH_RESIDENT_SEQS = 256  # A resident model gains little from more.
_MAX_PREFILL_ROWS = 8192
# The smallest batch that reaches this share of the best throughput wins.
_MIN_THROUGHPUT_SHARE = 0.97


class Planner(NamedTuple):
    """Lets a workload try out capacities for one model.

    Attributes:
        plan: Returns the plan for a capacity, or raises NtxError if that does not fit.
        state_bytes: One sequence's recurrent state, in the model and its draft together.
    """

    model: Decoder
    backend: Backend
    io: IOChoice
    context: int
    plan: Callable[[Capacity], Plan]
    state_bytes: int = 0

    def shared_capacity(self, sequences: int, pages: int = 0, prefill_rows: int = 0) -> Capacity:
        """Returns a capacity whose sequences share a KV cache. A size of 0 means the minimum."""
        return Capacity(self.context, sequences, shared_pages=pages, prefill_rows=prefill_rows)

    def try_plan(self, capacity: Capacity) -> Plan | None:
        try:
            return self.plan(capacity)
        except NtxError:
            return None

    def plan_while_fitting(self, capacities: Iterable[Capacity]) -> dict[Capacity, Plan]:
        """Plans the capacities in order, and stops at the first that does not fit."""
        plans = {}
        for capacity in capacities:
            plan = self.try_plan(capacity)
            if plan is None:
                break
            plans[capacity] = plan
        return plans

    def shrink_to_fit(self, sequences: int, pages: int, prefill_rows: int) -> Capacity:
        """Lowers the pages and rows until they fit.

        It ends at the minimum without trying that, so planning the result can still raise.
        """
        while pages or prefill_rows:
            capacity = self.shared_capacity(sequences, pages, prefill_rows)
            if self.try_plan(capacity) is not None:
                return capacity
            pages = pages * 3 // 4
            prefill_rows //= 2
        return self.shared_capacity(sequences)


@dataclass(frozen=True)
class InteractiveWorkload:
    """Stands for requests of unknown size, whose latency matters."""

    max_seqs: int = 1

    def __post_init__(self) -> None:
        _check_max_seqs(self.max_seqs)

    def capacity(self, planner: Planner) -> Capacity:
        """Starts from one context's pages, and adds as many as the model can afford."""
        sequences = self._affordable_sequences(planner)
        smallest = planner.plan(planner.shared_capacity(sequences))
        kv_bytes = smallest.kv_bytes
        if smallest.draft:
            kv_bytes += smallest.draft.kv_bytes
        page_bytes = kv_bytes / smallest.capacity.pages
        affordable_pages = smallest.capacity.pages + int(_affordable_bytes(smallest) / page_bytes)
        useful_pages = sequences * smallest.capacity.pages_per_sequence
        return planner.shrink_to_fit(sequences, min(affordable_pages, useful_pages), prefill_rows=0)

    def _affordable_sequences(self, planner: Planner) -> int:
        """Limits the sequences of a recurrent model, whose states take tens of megabytes each.

        They take that whether or not they are in use, so they get only half of what is affordable.
        """
        if not planner.state_bytes:
            return self.max_seqs
        single = planner.plan(planner.shared_capacity(1))
        extra_sequences = int(_affordable_bytes(single) / 2 / planner.state_bytes)
        sequences = min(self.max_seqs, 1 + extra_sequences)
        while sequences > 1:
            plan = planner.try_plan(planner.shared_capacity(sequences))
            if plan is not None:
                return plan.capacity.sequences
            sequences //= 2
        return 1


@dataclass(frozen=True)
class BatchWorkload:
    """Stands for many requests, of which only the total time matters. Token counts are means."""

    requests: int
    prompt_tokens: float
    answer_tokens: float
    max_seqs: int | None = None

    def __post_init__(self) -> None:
        _check_max_seqs(self.max_seqs)

    def capacity(self, planner: Planner) -> Capacity:
        """Chooses the batch size by its forecast throughput.

        A streamed byte of KV costs as much as a displaced byte of weights. So the KV cache goes to
        RAM only for batch sizes that do not fit in VRAM.
        """
        batch_sizes = self._batch_sizes()
        wanted = []
        for sequences in batch_sizes:
            pages = self._pages(sequences, planner.context)
            wanted.append(planner.shared_capacity(sequences, pages, self._prefill_rows(sequences)))
        plans = planner.plan_while_fitting(wanted)

        enough_sequences = min(batch_sizes[-1], _ENOUGH_RESIDENT_SEQS)
        large_enough = [capacity for capacity in plans if capacity.sequences >= enough_sequences]
        if large_enough and plans[large_enough[0]].is_resident:
            return large_enough[0]

        offloaded = [replace(capacity, kv_in_ram=True) for capacity in wanted[len(plans) :]]
        smallest = wanted[0]
        if not plans:
            sequences = smallest.sequences
            pages = self._pages(sequences, planner.context)
            smallest = planner.shrink_to_fit(sequences, pages, self._prefill_rows(sequences))
            plans |= planner.plan_while_fitting([smallest])
        plans |= planner.plan_while_fitting(offloaded)

        if not plans:
            return smallest  # Planning it will tell the user what does not fit.
        if len(plans) == 1:
            return next(iter(plans))
        return self._first_near_best(planner, plans)

    def _batch_sizes(self) -> list[int]:
        """Returns the numbers of sequences to choose from, in rising order."""
        limit = self.max_seqs or _BATCH_SIZES[-1]
        largest = max(min(self.requests, limit), 1)
        if self.max_seqs:
            return [largest]
        return [size for size in _BATCH_SIZES if size < largest] + [largest]

    def _pages(self, sequences: int, context: int) -> int:
        tokens_per_request = min(round(self.prompt_tokens + self.answer_tokens), context)
        return sequences * ceil_div(tokens_per_request, PAGE_SIZE)

    def _prefill_rows(self, sequences: int) -> int:
        return min(round(sequences * self.prompt_tokens), _MAX_PREFILL_ROWS)

    def _first_near_best(self, planner: Planner, plans: dict[Capacity, Plan]) -> Capacity:
        most_streamed = max(
            plans.values(), key=lambda plan: (plan.weight_bytes["disk"], plan.weight_bytes["ram"])
        )
        pass_s = pass_timer(planner.model, planner.backend, most_streamed, planner.io)
        rates = {capacity: self._requests_per_s(plan, pass_s) for capacity, plan in plans.items()}
        min_rate = _MIN_THROUGHPUT_SHARE * max(rates.values())
        return next(capacity for capacity, rate in rates.items() if rate >= min_rate)

    def _requests_per_s(self, plan: Plan, pass_s: PassTimer) -> float:
        """Forecasts one round, in which every sequence that has pages answers one request."""
        capacity = plan.capacity
        pages_per_request = max(self._pages(1, capacity.context), 1)
        sequences = min(capacity.sequences, capacity.pages // pages_per_request)
        prompt_rows = sequences * self.prompt_tokens
        prefill_passes = max(prompt_rows / capacity.rows, 1)
        prefill_s = prefill_passes * pass_s(plan, prompt_rows / prefill_passes)
        decode_passes = max(self.answer_tokens - 1, 0)
        decode_s = decode_passes * pass_s(plan, sequences)
        return sequences / (prefill_s + decode_s)


def _check_max_seqs(max_seqs: int | None) -> None:
    if max_seqs is not None and not 1 <= max_seqs <= MAX_SEQS:
        raise NtxError(f"--max-seqs {max_seqs} is out of range. Use 1 to {MAX_SEQS}.")


def _affordable_bytes(plan: Plan) -> float:
    """Returns how much more VRAM interactive use may take for its sequences."""
    if plan.is_resident:
        return plan.spare_bytes / 2
    # Disk is the slowest link, and once RAM is full, all that is displaced goes there.
    slowest_tier_bytes = plan.weight_bytes["disk"] or plan.weight_bytes["ram"]
    return _MAX_SLOWDOWN * slowest_tier_bytes
