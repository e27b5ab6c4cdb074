"""Runs a job on a Ray cluster. Only this process reads the input and writes the output."""

from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ntx_gds.errors import NtxError
from ntx_gds.jobs.actor import Actor, Reply
from ntx_gds.jobs.cluster import Seat, connected, describe, find_seats
from ntx_gds.jobs.job import BatchJob
from ntx_gds.jobs.requests import Request
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.sizes import ceil_div


@dataclass(eq=False)
class _Member:
    name: str
    actor: Any
    loaded: bool = False
    room: int = 0
    joules: float | None = None
    held: dict[int, Request] = field(default_factory=dict)  # by line


def run_on_ray(job: BatchJob, workload: BatchWorkload, address: str) -> None:
    with connected(address):
        _Dispatcher(job, workload, find_seats(job.runtime.settings, job.runtime.reporter)).run()


class _Dispatcher:
    """Each worker has at most one call under way, and is never asked again after one fails. So no line ends twice."""

    def __init__(self, job: BatchJob, workload: BatchWorkload, seats: list[Seat]) -> None:
        self._job, self._reporter = job, job.runtime.reporter
        self._calls: dict[Any, _Member] = {}
        self._orphans: list[Request] = []
        share = replace(workload, requests=ceil_div(workload.requests, len(seats)))
        self._all = [
            self._start(f"Worker {number} ({seat.host})", seat, share)
            for number, seat in enumerate(seats, 1)
        ]
        self._alive = list(self._all)
        self._reporter.note(
            f"Loading the model on {len(seats)} Ray worker{'s' * (len(seats) > 1)}..."
        )

    def run(self) -> None:
        tally = self._job.tally
        while tally.finished < tally.lines:
            (call,), _ = ray.wait(list(self._calls))
            member = self._calls.pop(call)
            try:
                reply = ray.get(call)
            except RayError as error:
                self._lose(member, error)
            else:
                self._receive(member, reply)
            self._deal()

    def _start(self, name: str, seat: Seat, share: BatchWorkload) -> _Member:
        member = _Member(name, ray.remote(Actor).options(**seat.options).remote())
        self._calls[
            member.actor.load.remote(seat.settings, share, self._job.output.record.model_digest)
        ] = member
        return member

    def _deal(self) -> None:
        calling = set(self._calls.values())
        for member in self._alive:
            if member not in calling:
                requests, self._orphans = self._orphans[: member.room], self._orphans[member.room :]
                requests += self._job.take(member.room - len(requests))
                member.held |= {request.line: request for request in requests}
                if member.held:
                    self._calls[member.actor.step.remote(requests)] = member

    def _receive(self, member: _Member, reply: Reply) -> None:
        for warning in reply.warnings:
            self._reporter.warn(f"{member.name}: {warning}")
        if not any(each.loaded for each in self._all):
            self._job.start()
        if not member.loaded:
            self._reporter.note(f"{member.name} is ready.")
        member.loaded, member.room, member.joules = True, reply.room, reply.joules
        for result in reply.step.results:
            del member.held[result.line]
        readings = [each.joules for each in self._all if each.loaded]
        self._job.tally.joules = None if None in readings else sum(filter(None, readings))
        self._job.finish(reply.step)

    def _lose(self, member: _Member, error: RayError) -> None:
        ray.kill(member.actor)
        self._alive.remove(member)
        self._orphans += member.held.values()
        died = isinstance(error, RayActorError) and member.loaded
        problem = f"{member.name} died." if died else f"{member.name} failed: {describe(error)}"
        if not self._alive:
            raise NtxError(f"{problem} No worker is left. Run the same command to resume.")
        self._reporter.warn(f"{problem} The others take its work.")
