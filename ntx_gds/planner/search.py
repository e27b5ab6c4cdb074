"""Tries out capacities for one model, to find its context and the token budget of a pass."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.fit import KVRamError
from ntx_gds.planner.plan import Plan
from ntx_gds.sizes import round_up

_CONTEXT_STEP = 256  # A context that memory sets is a multiple of this.
# The search for that context starts at the first of these that fits.
_FIRST_CONTEXTS = (4096, 2048, 1024, 512, _CONTEXT_STEP)
_AGENT_CONTEXT = 32_768  # A coding agent needs this much.

# Each pass of a prompt reads the streamed weights again, so a slower tier gets more chunks a pass.
_RESIDENT_CHUNKS = 1
_RAM_CHUNKS = 4
_DISK_CHUNKS = 16
_MAX_SCRATCH_SHARE = 0.25  # of the VRAM that the KV cache could otherwise have


class Planner(NamedTuple):
    """Lets a workload try out capacities.

    Attributes:
        context: The context that is wanted.
        plan: Returns the plan for a capacity, or raises NtxError if that does not fit.
        state_bytes: One sequence's recurrent state, in the model and its draft together.
        may_shorten: A context whose KV cache exceeds VRAM is shortened, and does not go to RAM.
    """

    model: Decoder
    backend: Backend
    io: IOChoice
    context: int
    plan: Callable[[Capacity], Plan]
    state_bytes: int = 0
    may_shorten: bool = False

    def smallest_capacity(self, context: int, sequences: int = 1) -> Capacity:
        """Returns a capacity with the pages of one context, and one chunk to a pass."""
        prefill_rows = min(self.backend.chunk_rows, context)
        return Capacity(context, sequences, shared_pages=0, prefill_rows=prefill_rows)

    def first_plan(self, sequences: int) -> Plan:
        """Returns a plan that fits, from which to grow. Raises NtxError if there is none."""
        if self.may_shorten:
            contexts = [min(context, self.context) for context in _FIRST_CONTEXTS]
            for context in contexts:
                plan = self.try_plan(self.smallest_capacity(context, sequences))
                if plan:
                    return plan
            # This raises. Its advice should lead to a context that is of some use.
            return self.plan(self.smallest_capacity(contexts[0], sequences))

        capacity = self.smallest_capacity(self.context, sequences)
        try:
            return self.plan(capacity)
        except NtxError as error:
            vram_error = error
        try:
            return self.plan(replace(capacity, kv_in_ram=True))
        except KVRamError as ram_error:
            raise NtxError(f"{vram_error} {ram_error}") from None
        except NtxError:
            raise vram_error from None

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

    def wanted_prefill_rows(self, plan: Plan) -> int:
        """Returns the token budget that suits the plan's slowest tier."""
        num_chunks = _RAM_CHUNKS
        growth = plan.vram_for_context(self.context) - plan.vram_for_context(plan.capacity.context)
        if plan.weight_bytes_at(plan.max_floor)["disk"]:
            num_chunks = _DISK_CHUNKS
        elif plan.is_resident and not plan.kv_ram_bytes and growth <= plan.spare_bytes:
            num_chunks = _RESIDENT_CHUNKS
        return num_chunks * self.backend.chunk_rows

    def with_token_budget(self, plan: Plan) -> Plan:
        """Gives a pass as many chunks as are wanted, if their scratch is affordable."""
        chunk_rows = self.backend.chunk_rows
        num_rows = min(self.wanted_prefill_rows(plan), round_up(self.context, chunk_rows))
        while num_rows > chunk_rows:
            larger = self.try_plan(replace(plan.capacity, prefill_rows=num_rows))
            if larger:
                extra_bytes = larger.reserved_bytes - plan.reserved_bytes
                if extra_bytes <= _MAX_SCRATCH_SHARE * plan.kv_room:
                    return larger
            num_rows = round_up(num_rows // 2, chunk_rows)
        return plan

    def with_longest_context(self, plan: Plan) -> Plan:
        """Lengthens the plan's context toward the wanted one, while its KV cache fits in VRAM."""
        contexts = _contexts_between(plan.capacity.context, self.context)
        # That estimate can be a little high, as allocations are rounded up.
        num_affordable = bisect_right(contexts, plan.vram_budget, key=plan.vram_for_context)
        longest = self._longest_of(contexts[:num_affordable], plan, _runs_as_well)
        if not _keeps_moe_units(longest):
            return longest
        max_context = min(self.context, _max_context_from_moe_units(longest))
        contexts = _contexts_between(longest.capacity.context, max_context)
        return self._longest_of(contexts, longest, _starts_as_well)

    def with_pages(self, plan: Plan, num_pages: int) -> Plan:
        """Gives the plan's KV cache up to so many pages, or as many of them as fit."""
        extra_pages = num_pages - plan.capacity.pages
        while extra_pages > 0:
            shared_pages = plan.capacity.pages + extra_pages
            larger = self.try_plan(replace(plan.capacity, shared_pages=shared_pages))
            if larger and _runs_as_well(larger, plan):
                return larger
            extra_pages = extra_pages * 3 // 4
        return plan

    def _longest_of(
        self, contexts: list[int], plan: Plan, is_as_good: Callable[[Plan, Plan], bool]
    ) -> Plan:
        """Gives the plan the last of these rising contexts that leaves it as good, if any does."""
        good_plans = [plan]

        def is_too_long(context: int) -> bool:
            min_rows = min(self.backend.chunk_rows, context)
            prefill_rows = max(plan.capacity.prefill_rows or 0, min_rows)
            capacity = replace(plan.capacity, context=context, prefill_rows=prefill_rows)
            longer = self.try_plan(capacity)
            if longer is None or not is_as_good(longer, plan):
                return True
            good_plans.append(longer)
            return False

        if contexts and is_too_long(contexts[-1]):
            bisect_left(contexts[:-1], True, key=is_too_long)
        return good_plans[-1]


def _contexts_between(shortest: int, longest: int) -> list[int]:
    """Lists the contexts to try. They end with `longest`, and leave out `shortest`."""
    if longest <= shortest:
        return []
    return [*range(shortest + _CONTEXT_STEP, longest, _CONTEXT_STEP), longest]


def _keeps_moe_units(plan: Plan) -> bool:
    """Tells whether the model is a MoE that streams no unit at any floor."""
    return bool(plan.experts.pools) and not plan.streams_units_at(plan.max_floor)


def _max_context_from_moe_units(plan: Plan) -> int:
    """Returns the longest context for which a MoE's units make way, if they fit in VRAM.

    Their rings would cost the expert cache more than a longer one is worth. With too little VRAM to
    keep the units, the KV cache may take their whole place. More VRAM must not give less than that.
    """
    num_pages = plan.placement.total_bytes // plan.layout.page_bytes
    return max(_AGENT_CONTEXT, round_up(num_pages * PAGE_SIZE, _CONTEXT_STEP))


def _runs_as_well(larger: Plan, plan: Plan) -> bool:
    """Tells whether a larger KV cache has left the units what `Plan.kv_room` has promised them."""
    if _keeps_moe_units(plan) and not _keeps_moe_units(larger):
        return False
    return _starts_as_well(larger, plan)


def _starts_as_well(larger: Plan, plan: Plan) -> bool:
    """Tells whether a larger KV cache leaves a short context as fast as it is in `plan`."""
    if larger.lacks_lookup and not plan.lacks_lookup:
        return False
    if plan.is_resident_at(0):
        # The rings for a long context could make every short one stream, or read its embeddings.
        keeps_embeddings = larger.embedding_in_ram or not plan.embedding_in_ram
        if not (larger.is_resident_at(0) and keeps_embeddings):
            return False
    if _keeps_moe_units(plan) and larger.streams_units_at(0):
        return False
    return larger.placement.overlaps_loads or not plan.placement.overlaps_loads
