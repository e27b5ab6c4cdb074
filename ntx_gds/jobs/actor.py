"""What runs in each Ray worker. It does not import Ray."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.jobs.fingerprint import fingerprint
from ntx_gds.jobs.requests import Request
from ntx_gds.jobs.worker import Step, Worker
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.protocol.openai.responder import Responder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime

_REPLY_EVERY_S = 1.0


@dataclass(frozen=True)
class Reply:
    step: Step
    room: int
    joules: float | None  # since loading
    warnings: list[str]


class Actor(Reporter):
    """Its engine lives until Ray ends the process."""

    def __init__(self) -> None:
        self._cleanup, self._warnings = ExitStack(), list[str]()

    def warn(self, message: str) -> None:
        self._warnings.append(message)

    def load(self, settings: Settings, workload: BatchWorkload, model_digest: str) -> Reply:
        runtime = Runtime(settings, self)
        if fingerprint(runtime.model.file) != model_digest:
            raise NtxError(
                f"Its {runtime.model.file.path} is not the job's model. Copy the same file to every node."
            )
        self._worker = Worker(
            Responder(runtime), self._cleanup.enter_context(runtime.engine(workload))
        )
        return self._reply(Step())

    def step(self, requests: Sequence[Request]) -> Reply:
        """Runs on until a request ends, so that quick passes do not each wait for the network."""
        total = Step(self._worker.add(requests))
        deadline = time.monotonic() + _REPLY_EVERY_S

        def wants_pass() -> bool:
            return self._worker.busy and not total.results and time.monotonic() < deadline

        self._worker.run(wants_pass, report=total.add)
        return self._reply(total)

    def _reply(self, step: Step) -> Reply:
        warnings, self._warnings = self._warnings, []
        return Reply(step, self._worker.room, self._worker.energy.joules(), warnings)
