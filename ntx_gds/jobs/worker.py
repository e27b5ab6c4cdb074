"""A worker runs one engine's share of a job, in this process or in a Ray actor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ntx_gds.jobs.cut_short import cut_short_failure
from ntx_gds.jobs.energy import EnergyMeter
from ntx_gds.jobs.rows import Answer, BatchItem, Failure, Result
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import Responder
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.scheduler.loop import EngineLoop


@dataclass
class Step:
    """A step is what a worker has done since it last reported."""

    results: list[Result] = field(default_factory=list)
    generated_tokens: int = 0  # This includes the tokens of unfinished answers.
    passes: int = 0
    pass_s: float = 0.0
    cpu_bytes: int = 0  # The CPU's cores computed on these weights, beside a GPU.

    def add(self, later: "Step") -> None:
        self.results += later.results
        self.generated_tokens += later.generated_tokens
        self.passes += later.passes
        self.pass_s += later.pass_s
        self.cpu_bytes += later.cpu_bytes


class _OpenItem(NamedTuple):
    item: BatchItem
    response: ResponseBuilder


class Worker:
    """Holds only as many items as can run at once, so its memory does not grow with the job."""

    def __init__(self, responder: Responder, engine: EngineLoop) -> None:
        self.energy = EnergyMeter(engine.runner.backend.pci_bus_id)
        self._responder = responder
        self._engine = engine
        self._open: list[_OpenItem] = []
        self._reported = self._totals()

    @property
    def num_items_wanted(self) -> int:
        """Tells how many more items the worker has places for."""
        num_held = len(self._engine.running) + len(self._engine.waiting)
        return max(self._engine.max_seqs - num_held, 0)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def add(self, items: Sequence[BatchItem]) -> list[Result]:
        """Queues the valid items. Returns a failure for each of the others."""
        refused: list[Result] = []
        for item in items:
            try:
                response = self._responder.accept(item.url, item.body, item.defaults)
            except RequestError as error:
                refused.append(Failure.from_error(item.label, error))
                continue
            for request in response.generations:
                self._engine.add(request)
            self._open.append(_OpenItem(item, response))
        return refused

    def run(self, wants_pass: Callable[[], bool], report: Callable[[Step], None]) -> None:
        """Runs the engine loop while `wants_pass` returns true, and reports each pass."""
        self._engine.run(wants_pass, after_pass=lambda requests: report(self._take_step()))

    def _take_step(self) -> Step:
        before = self._reported
        now = self._totals()
        self._reported = now
        return Step(
            results=self._take_results(),
            generated_tokens=now.generated_tokens - before.generated_tokens,
            passes=now.passes - before.passes,
            pass_s=now.pass_s - before.pass_s,
            cpu_bytes=now.cpu_bytes - before.cpu_bytes,
        )

    def _totals(self) -> Step:
        engine = self._engine
        return Step(
            generated_tokens=engine.generated_tokens,
            passes=engine.prefill.passes + engine.decode.passes,
            pass_s=engine.prefill.seconds + engine.decode.seconds,
            cpu_bytes=engine.prefill.cpu_bytes + engine.decode.cpu_bytes,
        )

    def _take_results(self) -> list[Result]:
        finished = [item for item in self._open if item.response.finished]
        if finished:
            self._open = [item for item in self._open if not item.response.finished]
        return [_result(item, response) for item, response in finished]


def _result(item: BatchItem, response: ResponseBuilder) -> Result:
    try:
        body = response.whole_response()
    except RequestError as error:
        return Failure.from_error(item.label, error)
    body.pop("timings", None)  # A job's answers share passes, and its output is repeatable.
    if response.json_cut_short:
        return cut_short_failure(item, response, body)
    return Answer(item.label, body)
