"""One engine's share of a job, in this process or in a Ray actor."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ntx_gds.jobs.energy import EnergyMeter
from ntx_gds.jobs.requests import Request
from ntx_gds.jobs.rows import Answer, CustomId, Failure, Result
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import Responder
from ntx_gds.protocol.openai.response import ResponseBuilder
from ntx_gds.scheduler.loop import EngineLoop


@dataclass
class Step:
    results: list[Result] = field(default_factory=list)
    generated_tokens: int = 0  # in this step, those of unfinished answers included
    passes: int = 0
    pass_s: float = 0.0

    def __add__(self, other: "Step") -> "Step":
        tokens = self.generated_tokens + other.generated_tokens
        return Step(
            self.results + other.results,
            tokens,
            self.passes + other.passes,
            self.pass_s + other.pass_s,
        )


class Worker:
    """Holds only as many requests as can run at once, so its memory does not grow with the job."""

    def __init__(self, responder: Responder, engine: EngineLoop) -> None:
        self._responder, self._engine = responder, engine
        self._open: list[tuple[int, CustomId, ResponseBuilder]] = []
        self.energy = EnergyMeter(engine.runner.backend.pci_bus_id)

    @property
    def room(self) -> int:
        """How many more requests it wants."""
        engine = self._engine
        return max(engine.max_seqs - len(engine.running) - len(engine.waiting), 0)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def step(self, requests: Sequence[Request]) -> Step:
        """Runs a pass, unless a request was refused: then the caller can first fill its place."""
        engine = self._engine
        if refused := [failure for request in requests if (failure := self._add(request))]:
            return Step(list(refused))
        tokens, passes, seconds = self._counters()
        if engine.busy:
            engine.step()
        now = self._counters()
        return Step(self._collect(), now[0] - tokens, now[1] - passes, now[2] - seconds)

    def _counters(self) -> tuple[int, int, float]:
        prefill, decode = self._engine.prefill, self._engine.decode
        return (
            self._engine.generated_tokens,
            prefill.passes + decode.passes,
            prefill.seconds + decode.seconds,
        )

    def _add(self, request: Request) -> Failure | None:
        try:
            exchange = self._responder.accept(request.url, request.body)
        except RequestError as error:
            return _failure(request.line, request.custom_id, error)
        for generation in exchange.generations:
            self._engine.add(generation)
        self._open.append((request.line, request.custom_id, exchange))
        return None

    def _collect(self) -> list[Result]:
        ended = [each for each in self._open if each[2].ended]
        if ended:
            self._open = [each for each in self._open if not each[2].ended]
        return [_result(*each) for each in ended]


def _result(line: int, custom_id: CustomId, exchange: ResponseBuilder) -> Result:
    try:
        return Answer(line, custom_id, exchange.response())
    except RequestError as error:
        return _failure(line, custom_id, error)


def _failure(line: int, custom_id: CustomId, error: RequestError) -> Failure:
    fields = error.body()["error"]
    return Failure(
        line, custom_id, fields["code"] or fields["type"], fields["message"], fields["param"]
    )
