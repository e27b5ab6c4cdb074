"""Runs a job on a Ray cluster. Only this process reads the input and writes the output."""

from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ntx_gds.errors import NtxError
from ntx_gds.jobs.actor import Actor, ActorReply
from ntx_gds.jobs.cluster import WorkerSpec, connect, describe_error, plan_workers
from ntx_gds.jobs.items import BatchItem
from ntx_gds.jobs.job import BatchJob
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.sizes import ceil_div


@dataclass(eq=False)
class _RemoteWorker:
    """This is what the dispatcher knows of an actor, as of its last reply."""

    name: str
    actor: Any
    is_loaded: bool = False
    num_items_wanted: int = 0
    joules: float | None = None
    items_by_line: dict[int, BatchItem] = field(default_factory=dict)  # These are unfinished.


def run_on_ray(job: BatchJob, workload: BatchWorkload, address: str) -> None:
    """Blocks until the job is finished. Raises NtxError if every worker fails first."""
    with connect(address):
        specs = plan_workers(job.runtime.settings, job.runtime.reporter)
        _Dispatcher(job, workload, specs).run()


class _Dispatcher:
    """Hands items to the workers, and gives those of a failed worker to the others.

    A worker has at most one call in flight, and is never called again after one fails. So no item
    finishes twice.
    """

    def __init__(self, job: BatchJob, workload: BatchWorkload, specs: list[WorkerSpec]) -> None:
        self._job = job
        self._reporter = job.runtime.reporter
        self._calls_in_flight: dict[Any, _RemoteWorker] = {}  # The keys are Ray's object refs.
        self._items_to_retry: list[BatchItem] = []
        self._workers: list[_RemoteWorker] = []

        requests_per_worker = ceil_div(workload.requests, len(specs))
        worker_workload = replace(workload, requests=requests_per_worker)
        for number, spec in enumerate(specs, 1):
            self._start_worker(f"Worker {number} ({spec.host})", spec, worker_workload)
        self._live_workers = list(self._workers)
        noun = "workers" if len(specs) > 1 else "worker"
        self._reporter.note(f"Loading the model on {len(specs)} Ray {noun}...")

    def run(self) -> None:
        stats = self._job.stats
        while stats.num_finished < stats.num_items:
            finished_calls, _ = ray.wait(list(self._calls_in_flight), num_returns=1)
            call = finished_calls[0]
            worker = self._calls_in_flight.pop(call)
            try:
                reply = ray.get(call)
            except RayError as error:
                self._handle_failure(worker, error)
            else:
                self._handle_reply(worker, reply)
            self._call_idle_workers()

    def _start_worker(self, name: str, spec: WorkerSpec, workload: BatchWorkload) -> None:
        actor: Any = ray.remote(Actor).options(**spec.actor_options).remote()
        worker = _RemoteWorker(name, actor)
        self._workers.append(worker)
        call = actor.load.remote(spec.settings, workload, self._job.output.record.model_digest)
        self._calls_in_flight[call] = worker

    def _call_idle_workers(self) -> None:
        busy_workers = set(self._calls_in_flight.values())
        for worker in self._live_workers:
            if worker in busy_workers:
                continue
            new_items = self._take_items(worker.num_items_wanted)
            for item in new_items:
                worker.items_by_line[item.line] = item
            if worker.items_by_line:
                call = worker.actor.step.remote(new_items)
                self._calls_in_flight[call] = worker

    def _take_items(self, max_items: int) -> list[BatchItem]:
        """Takes the items of failed workers first, and then unread ones."""
        retried = self._items_to_retry[:max_items]
        del self._items_to_retry[:max_items]
        return retried + self._job.take_items(max_items - len(retried))

    def _handle_reply(self, worker: _RemoteWorker, reply: ActorReply) -> None:
        for warning in reply.warnings:
            self._reporter.warn(f"{worker.name}: {warning}")
        if not any(other.is_loaded for other in self._workers):
            self._job.start()
        if not worker.is_loaded:
            self._reporter.note(f"{worker.name} is ready.")

        worker.is_loaded = True
        worker.num_items_wanted = reply.num_items_wanted
        worker.joules = reply.joules
        for result in reply.step.results:
            del worker.items_by_line[result.line]
        self._job.stats.joules = self._total_joules()
        self._job.record_step(reply.step)

    def _total_joules(self) -> float | None:
        """Adds up the energy of every worker that loaded. It is None if any reading is unknown."""
        readings = [worker.joules for worker in self._workers if worker.is_loaded]
        known = [joules for joules in readings if joules is not None]
        return sum(known) if len(known) == len(readings) else None

    def _handle_failure(self, worker: _RemoteWorker, error: RayError) -> None:
        ray.kill(worker.actor)
        self._live_workers.remove(worker)
        self._items_to_retry.extend(worker.items_by_line.values())

        if isinstance(error, RayActorError) and worker.is_loaded:
            problem = f"{worker.name} died."
        else:
            problem = f"{worker.name} failed: {describe_error(error)}"
        if not self._live_workers:
            raise NtxError(f"{problem} No worker is left. Run the same command to resume.")
        self._reporter.warn(f"{problem} The others take its work.")
