"""Joins a job's input to its output. An engine's loop takes requests from here, and hands back its steps."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.jobs.defaults import Defaults
from ntx_gds.jobs.estimate import estimate
from ntx_gds.jobs.fingerprint import fingerprint
from ntx_gds.jobs.lines import LineFile
from ntx_gds.jobs.output import Output, check_apart, open_output
from ntx_gds.jobs.record import Record
from ntx_gds.jobs.requests import Request, Requests
from ntx_gds.jobs.rows import Failure, Result
from ntx_gds.jobs.tally import Tally
from ntx_gds.jobs.worker import Step, Worker
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.protocol.openai.responder import Responder
from ntx_gds.runtime import Runtime

_SAMPLE_LINES = 64
_MAX_HELD_FAILURES = 1024


class BatchJob:
    def __init__(
        self,
        runtime: Runtime,
        responder: Responder,
        requests: Requests,
        output: Output,
        defaults: Defaults,
    ) -> None:
        self.runtime, self.responder, self.output, self.lines = (
            runtime,
            responder,
            output,
            requests.count,
        )
        self.tally = Tally(requests.count - output.rows)
        self.on_progress: Callable[[], None] = lambda: None
        self._requests, self._defaults = requests, defaults
        self._unread = requests.read(lambda line: not output.done[line])

    def workload(self, max_seqs: int | None) -> BatchWorkload:
        """From lines spread over those that are left. Call it before `take`."""
        left, places = self.tally.lines, count()
        chosen = {left * number // _SAMPLE_LINES for number in range(_SAMPLE_LINES)}
        lines = self._requests.read(
            lambda line: not self.output.done[line] and next(places) in chosen
        )
        sample = (self._fill(line) for line in lines if isinstance(line, Request))
        workload = estimate(sample, left, self.responder, self.runtime.settings.context, max_seqs)
        self.tally.guessed_tokens = workload.answer_tokens * workload.requests / left
        return workload

    def start(self) -> None:
        """An engine is loaded."""
        self.tally.start()
        self.on_progress()

    def take(self, most: int) -> list[Request]:
        """Fewer only at the end of the input. Lines that hold no request get their rows on the way."""
        taken, failures = list[Request](), list[Result]()
        while len(taken) < most and (line := next(self._unread, None)):
            if isinstance(line, Failure):
                failures.append(line)
            else:
                taken.append(self._fill(line))
            if len(failures) == _MAX_HELD_FAILURES:
                self.finish(Step(failures))
                failures = []
        if failures:
            self.finish(Step(failures))
        return taken

    def finish(self, step: Step) -> None:
        self.output.append(step.results)
        self.tally.add(step)
        self.on_progress()

    def _fill(self, request: Request) -> Request:
        return self._defaults.fill(request, self.output.record.seed)


@contextmanager
def open_job(
    runtime: Runtime, source: Path, target: Path, defaults: Defaults
) -> Iterator[BatchJob]:
    """Reads both files, and loads no weights. The output stays locked inside."""
    if defaults.system is not None and not runtime.template:
        raise NtxError(
            f"--system needs a chat template, and {runtime.model.file.path} has none. Put it in the prompts."
        )
    defaults.check(responder := Responder(runtime))
    with closing(LineFile(source)) as file:
        check_apart(target, source)
        requests = Requests(file, text_is_chat=bool(runtime.template) and not defaults.raw)
        with open_output(
            target, _new_record(runtime, file, defaults), requests.last_line, runtime.reporter
        ) as output:
            yield BatchJob(runtime, responder, requests, output, defaults)


def run_here(job: BatchJob, workload: BatchWorkload) -> None:
    with job.runtime.engine(workload) as engine:
        worker = Worker(job.responder, engine)

        def refill() -> bool:
            """Fills every free place, also those of refused requests. Tells whether any is taken."""
            while refused := worker.add(job.take(worker.room)):
                job.finish(Step(refused))
            return worker.busy

        job.start()
        try:
            worker.run(wants_pass=refill, report=job.finish)
        finally:
            job.tally.joules = worker.energy.joules()


def _new_record(runtime: Runtime, file: LineFile, defaults: Defaults) -> Record:
    settings, model, seed = runtime.settings, runtime.model.file, defaults.sampling.seed
    flags = {
        "--context": settings.context,
        "--kv-type": settings.kv_type,
        "--skip-layers": settings.skip_layers,
    }
    return Record(
        id=secrets.token_hex(6),
        seed=secrets.randbits(32) if seed is None else seed,
        model=str(model.path),
        model_digest=fingerprint(model),
        input=str(file.path),
        input_digest=file.digest,
        options=flags | defaults.flags(),
    )
