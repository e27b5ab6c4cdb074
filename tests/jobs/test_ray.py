"""A real cluster of two nodes on the loopback address."""

import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import pytest

from tests.support import local_ray
from tests.support.batch_jobs import (
    batch,
    prompts,
    rows,
    started,
    texts,
    wait_for_rows,
    write_lines,
)
from tests.support.program import ROOT

LINES = [*prompts(200), "not JSON", {"prompt": "x" * 300}]


class Cluster(NamedTuple):
    address: str
    environment: dict  # in which to join it
    pid: int


@pytest.fixture(scope="module")
def cluster(other_model):
    """The first node claims two GPUs that no machine has."""
    with tempfile.TemporaryDirectory(
        prefix="ray", ignore_cleanup_errors=True
    ) as folder:  # short, for its sockets
        ours = {
            "RAY_TMPDIR": folder,
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "98,99",
            "OMP_NUM_THREADS": "1",
        }
        environment = os.environ | local_ray.ENVIRONMENT | ours
        command = [sys.executable, "-P", local_ray.__file__, "2,0"]
        with Popen(
            command, stdin=PIPE, stdout=PIPE, env=environment, cwd=other_model.parent
        ) as process:
            address = process.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:")
            yield Cluster(address, environment, process.pid)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("in") / "in.jsonl", LINES)


@pytest.fixture(scope="module")
def expected(model, source):
    batch(model, source, out := source.with_name("local.jsonl"), "--seed", 1, status=3)
    return texts(out)


def actors(cluster, title=b"ray::Actor"):
    """Only among the descendants of our own cluster's process."""
    parents, titles = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int(
                (folder / "stat").read_text().rpartition(")")[2].split()[1]
            )
            titles[int(folder.name)] = (folder / "cmdline").read_bytes()

    def descends(pid):
        return pid == cluster.pid or (pid in parents and descends(parents[pid]))

    return [pid for pid, found in titles.items() if found.startswith(title) and descends(pid)]


@contextmanager
def with_one_worker_frozen(model, source, out, cluster):
    """Yields the job and that worker, which holds requests, once the other has answered some."""
    arguments = (model, source, out, "--seed", 1, "--max-seqs", 2, "--ray", cluster.address)
    with started(*arguments, env=cluster.environment) as process:
        while not (stepping := actors(cluster, b"ray::Actor.step")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        os.kill(stepping[0], signal.SIGSTOP)
        try:
            wait_for_rows(process, out, out.read_bytes().count(b"\n") + 10)
            yield process, stepping[0]
        finally:
            with suppress(ProcessLookupError):
                os.kill(stepping[0], signal.SIGKILL)


def test_the_other_worker_takes_a_dead_ones_requests(model, source, expected, cluster, tmp_path):
    with with_one_worker_frozen(model, source, out := tmp_path / "out", cluster) as (
        process,
        worker,
    ):
        os.kill(worker, signal.SIGKILL)
        said = process.stderr.read()
        assert process.wait() == 3 and said.count("died. The others take its work") == 1, said
    assert said.count("is ready") == 2 and texts(out) == expected


def test_a_job_that_loses_every_worker_resumes_with_ray_or_without(
    model, source, expected, cluster, tmp_path
):
    with with_one_worker_frozen(model, source, out := tmp_path / "out", cluster) as (process, _):
        for worker in actors(cluster):
            os.kill(worker, signal.SIGKILL)
        said = process.stderr.read()
        assert process.wait() == 1 and "No worker is left" in said and "Traceback" not in said, said
    assert 10 <= len(rows(out)) < len(LINES)
    batch(model, source, out, "--seed", 1, status=3)
    out.write_bytes(out.read_bytes()[:-9000])
    batch(
        model, source, out, "--seed", 1, "--ray", cluster.address, status=3, env=cluster.environment
    )
    assert texts(out) == expected


def test_a_worker_with_another_model_answers_nothing(model, source, cluster, tmp_path):
    differs_by_process = f"/proc/self/cwd/{model.name}"
    arguments = (differs_by_process, source, out := tmp_path / "out", "--ray", cluster.address)
    said = batch(*arguments, status=1, env=cluster.environment, cwd=model.parent).stderr
    assert said.count("is not the job's model") == 2 and not rows(out)


def test_each_gpu_gets_a_worker_which_never_falls_back_to_the_cpu(model, source, cluster, tmp_path):
    arguments = (model, source, tmp_path / "out", "--ray", cluster.address, "--backend", "auto")
    said = batch(*arguments, status=1, env=cluster.environment).stderr
    assert "on 2 Ray workers" in said and said.count("failed: ") == 2 and "is ready" not in said


def test_a_bad_address_is_refused_at_once(model, source, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, reason in (
            (f"127.0.0.1:{deaf.getsockname()[1]}", "cannot reach"),
            ("", "not an address"),
        ):
            result = batch(
                model,
                source,
                tmp_path / "out",
                "--ray",
                address,
                status=1,
                env=os.environ | local_ray.ENVIRONMENT,
            )
            assert reason in result.stderr
