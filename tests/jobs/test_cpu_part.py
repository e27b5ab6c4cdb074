"""The workers of one node's GPUs divide its cores."""

import pytest

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.jobs import cpu_part
from ntx_gds.jobs.cpu_part import CpuPart, confine_to_part


@pytest.fixture
def confine(monkeypatch):
    """Gives a function that returns each worker's CPUs, and the threads that it runs with."""

    def confine_workers(cores, num_workers, threads=None):
        masks = []
        monkeypatch.setattr(cpu_part, "choose_cpus", lambda threads, pci_bus_id: list(cores))
        monkeypatch.setattr(cpu_part.os, "sched_setaffinity", lambda _, cpus: masks.append(cpus))
        settings = Settings(model="m.gguf", threads=threads)
        parts = [CpuPart(index, num_workers) for index in range(num_workers)]
        return masks, [confine_to_part(part, settings).threads for part in parts]

    return confine_workers


@pytest.mark.parametrize("num_workers", [2, 3, 8])
@pytest.mark.parametrize("threads", [None, 2])
def test_each_core_goes_to_one_worker(confine, num_workers, threads):
    cores = range(0, 34, 2)
    masks, worker_threads = confine(cores, num_workers, threads)
    assert sorted(cpu for mask in masks for cpu in mask) == list(cores)
    assert min(map(len, masks)) == len(cores) // num_workers
    assert worker_threads == [threads] * num_workers


def test_workers_that_pin_no_threads_against_each_other_stay_free(confine):
    assert confine(range(8), num_workers=1) == ([], [None])
    assert confine(range(8), num_workers=2, threads=0) == ([], [0, 0])
    assert confine(range(2), num_workers=3) == ([], [0, 0, 0])


def test_too_many_threads_for_a_node_are_refused(confine):
    with pytest.raises(NtxError, match="2 GPUs, which share 9 cores. Pass --threads 4 or less"):
        confine(range(9), num_workers=2, threads=5)
