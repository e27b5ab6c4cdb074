"""Sizes the KV cache for many sequences. Each page of it displaces weights, which then cross a link every pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.forecast import pass_timer
from ntx_gds.planner.plan import Plan
from ntx_gds.sizes import ceil_div

MAX_SEQS = 4096
_SLOWDOWN = 0.1  # of a streamed pass, that further pages for interactive use may cause
_MAX_PROMPT_ROWS = 8192
_SEQUENCE_COUNTS = sorted({size << shift for size in (2, 3) for shift in range(10)} | {1})[
    :-1
]  # 1 to 1024
_RESIDENT_SEQS = 256  # a resident model gains little from more
_CLOSE_ENOUGH = 0.97


class Planner(NamedTuple):
    model: Decoder
    backend: Backend
    io: IOChoice
    context: int
    plan: Callable[[Capacity], Plan]  # raises NtxError if that does not fit
    state_bytes: int = 0  # of a sequence, in the model's and the draft's recurrent layers

    def while_they_fit(self, capacities: Iterable[Capacity]) -> Iterator[tuple[Capacity, Plan]]:
        with suppress(NtxError):
            for capacity in capacities:
                yield capacity, self.plan(capacity)

    def largest_that_fits(self, sequences: int, pages: int, prompt_rows: int) -> Capacity:
        """With fewer pages and rows if need be. If even the least does not fit, planning it will say so."""
        while pages or prompt_rows:
            with suppress(NtxError):
                self.plan(capacity := Capacity(self.context, sequences, 0, pages, prompt_rows))
                return capacity
            pages, prompt_rows = pages * 3 // 4, prompt_rows // 2
        return Capacity(self.context, sequences, 0, 0, 0)


def _check_max_seqs(max_seqs: int | None) -> None:
    if max_seqs is not None and not 1 <= max_seqs <= MAX_SEQS:
        raise NtxError(f"--max-seqs {max_seqs} is out of range. Use 1 to {MAX_SEQS}.")


@dataclass(frozen=True)
class InteractiveWorkload:
    """Interactive use: requests of unknown size, whose latency matters."""

    max_seqs: int = 1

    def __post_init__(self) -> None:
        _check_max_seqs(self.max_seqs)

    def capacity(self, planner: Planner) -> Capacity:
        sequences = self._sequences(planner)
        least = planner.plan(Capacity(planner.context, sequences, 0, 0, 0))
        page_bytes = (
            least.kv_bytes + (least.draft.kv_bytes if least.draft else 0)
        ) / least.capacity.pages
        pages = least.capacity.pages + int(_affordable_bytes(least) / page_bytes)
        return planner.largest_that_fits(
            sequences, min(pages, sequences * least.capacity.pages_per_sequence), 0
        )

    def _sequences(self, planner: Planner) -> int:
        """Recurrent states take tens of megabytes each, used or not. They get up to half of what is affordable."""
        if not planner.state_bytes:
            return self.max_seqs
        one = planner.plan(Capacity(planner.context, 1, 0, 0, 0))
        sequences = min(self.max_seqs, 1 + int(_affordable_bytes(one) / 2 / planner.state_bytes))
        while sequences > 1:
            with suppress(NtxError):
                return planner.plan(
                    Capacity(planner.context, sequences, 0, 0, 0)
                ).capacity.sequences
            sequences //= 2
        return 1


def _affordable_bytes(plan: Plan) -> float:
    """Disk is the slowest link, and all that is displaced goes there once RAM is full."""
    held = plan.weight_bytes
    return plan.spare_bytes / 2 if plan.is_resident else _SLOWDOWN * (held["disk"] or held["ram"])


@dataclass(frozen=True)
class BatchWorkload:
    """Many requests, of which only the total time matters. The token counts are means."""

    requests: int
    prompt_tokens: float
    answer_tokens: float
    max_seqs: int | None = None

    def __post_init__(self) -> None:
        _check_max_seqs(self.max_seqs)

    def capacity(self, planner: Planner) -> Capacity:
        """A byte of KV that is streamed costs what a displaced byte of weights does, so RAM gets it only past VRAM."""
        most = max(min(self.requests, self.max_seqs or _SEQUENCE_COUNTS[-1]), 1)
        counts = (
            [most]
            if self.max_seqs
            else [*(count for count in _SEQUENCE_COUNTS if count < most), most]
        )
        wanted = [
            Capacity(planner.context, count, 0, *self._needs(count, planner.context))
            for count in counts
        ]
        options = dict(planner.while_they_fit(wanted))
        enough = next(
            (each for each in options if each.sequences >= min(most, _RESIDENT_SEQS)), None
        )
        if enough and options[enough].is_resident:
            return enough
        in_ram = [replace(each, kv_in_ram=True) for each in wanted[len(options) :]]
        if not options:
            wanted[0] = planner.largest_that_fits(
                counts[0], *self._needs(counts[0], planner.context)
            )
            options.update(planner.while_they_fit(wanted[:1]))
        options.update(planner.while_they_fit(in_ram))
        if len(options) <= 1:
            return next(iter(options), wanted[0])
        largest = max(
            options.values(), key=lambda plan: (plan.weight_bytes["disk"], plan.weight_bytes["ram"])
        )
        seconds = pass_timer(planner.model, planner.backend, largest, planner.io)
        rates = {each: self._requests_s(plan, seconds) for each, plan in options.items()}
        return next(
            each for each, rate in rates.items() if rate >= _CLOSE_ENOUGH * max(rates.values())
        )

    def _needs(self, sequences: int, context: int) -> tuple[int, int]:
        pages = ceil_div(min(round(self.prompt_tokens + self.answer_tokens), context), PAGE_SIZE)
        return sequences * pages, min(round(sequences * self.prompt_tokens), _MAX_PROMPT_ROWS)

    def _requests_s(self, plan: Plan, seconds: Callable[[Plan, float], float]) -> float:
        """From a wave in which every place that has pages answers one request."""
        capacity = plan.capacity
        sequences = min(
            capacity.sequences, capacity.pages // max(self._needs(1, capacity.context)[0], 1)
        )
        prompt_rows = sequences * self.prompt_tokens
        prefills = max(prompt_rows / capacity.rows, 1)
        decodes = max(self.answer_tokens - 1, 0)
        return sequences / (
            prefills * seconds(plan, prompt_rows / prefills) + decodes * seconds(plan, sequences)
        )
