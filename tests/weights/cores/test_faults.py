"""Workers that are dead, late or stopped change no logit, and idle ones use no CPU."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.io.host_memory import host_array
from ntx_gds.native.workers import MailboxWorkers
from ntx_gds.weights.cores import workers
from tests.support.backends import GPU, half_resident, load, random_tokens, run
from tests.support.cores import backend_with_cores, configure_workers, force_share
from tests.support.moe_models import vram_for
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny

PASSES = [1], [2], [3, 4], [5]


class DeadWorkers(MailboxWorkers):
    """Has real threads, which watch another mailbox than the one that the GPU posts to."""

    def __init__(self, memory, *args):
        super().__init__(host_array(memory.nbytes), *args)


def write_model(folder, kind):
    """Returns a model's path, and a budget with which it streams."""
    path = folder / "m.gguf"
    if kind == "dense":
        return write_tiny(path, layers=4, n_ff=256, types=Type.Q8_0), half_resident
    moe = {"arch": "qwen3moe", "experts": 12, "experts_used": 3}
    return write_tiny(path, layers=2, n_ff=64, types=Type.Q8_0, **moe), vram_for(10)


@pytest.mark.parametrize("backend", ["emulated", GPU])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_the_gpu_finishes_the_pass_and_goes_on_alone(tmp_path, monkeypatch, backend, kind):
    path, budget = write_model(tmp_path, kind)
    with load(path, backend) as resident:
        expected = run(resident, *PASSES)

    monkeypatch.setattr(workers, "MailboxWorkers", DeadWorkers)
    monkeypatch.setattr("ntx_gds.weights.cores.balance.Balance.share", lambda *_: 1.0)
    reporter = Recorder()
    with load(path, backend_with_cores(backend), weight_budget=budget, reporter=reporter) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        assert runner.cores.workers.late_passes == 1
    assert reporter.text.count("did not answer in time") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("patience_s", [0, 3e-6, 1e-5, 3e-5])
def test_jobs_may_be_withdrawn_at_any_moment(tmp_path, monkeypatch, kind, patience_s):
    path, budget = write_model(tmp_path, kind)
    passes = [[token] for token in random_tokens(200)]
    with load(path, "gpu") as resident:
        expected = run(resident, *passes)

    configure_workers(monkeypatch, patience_s=patience_s)
    force_share(monkeypatch, 0.9)
    with load(path, backend_with_cores("gpu"), weight_budget=budget) as runner:
        assert np.array_equal(run(runner, *passes), expected)
        assert patience_s > 0 or runner.cores.workers.late_passes > 0


def decode_until_told(kind, folder):
    """Runs as a child process, and repeats one answer until its parent makes a file."""
    path, budget = write_model(folder, kind)
    passes = [[token] for token in random_tokens(100)]
    with load(path, "gpu") as resident:
        expected = run(resident, *passes)
    with pytest.MonkeyPatch.context() as patch:
        force_share(patch, 0.9)
        with load(path, backend_with_cores("gpu"), weight_budget=budget) as runner:
            print("decoding", flush=True)
            while not (folder / "enough").exists():
                assert np.array_equal(run(runner, *passes), expected)
            assert runner.weights.traffic.cpu_bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_sigstop_and_sigcont_lose_nothing(tmp_path, kind):
    with backend_with_cores("gpu"):  # This skips the test if there is no GPU.
        pass
    command = [sys.executable, "-m", __name__, kind, str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "decoding\n"
        for _ in range(12):
            time.sleep(0.1)
            child.send_signal(signal.SIGSTOP)
            time.sleep(2 * workers.PATIENCE_S)
            child.send_signal(signal.SIGCONT)
        (tmp_path / "enough").touch()
    assert child.returncode == 0


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def is_asleep(thread_id):
    stat = Path(f"/proc/self/task/{thread_id}/stat").read_text()
    return stat.rpartition(")")[2].split()[0] == "S"


@pytest.mark.parametrize("backend", ["emulated", GPU])
def test_workers_sleep_after_the_last_pass(tmp_path, monkeypatch, backend):
    started = set()

    def start_workers(*args):
        before = thread_ids()
        threads = MailboxWorkers(*args)
        started.update(thread_ids() - before)
        return threads

    path, budget = write_model(tmp_path, "moe")
    configure_workers(monkeypatch)
    monkeypatch.setattr(workers, "MailboxWorkers", start_workers)
    force_share(monkeypatch, 0.9)
    with load(path, backend_with_cores(backend), weight_budget=budget) as runner:
        run(runner, [1], [2])
        deadline = time.monotonic() + 60
        while not all(map(is_asleep, started)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert started


if __name__ == "__main__":
    decode_until_told(sys.argv[1], Path(sys.argv[2]))
