"""Checks the choice of CPUs on fake /proc and /sys trees that are shaped like real machines."""

import os

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.native.cpus import choose_cpus

GPU = "0000:01:00.0"


class Machine:
    """Writes a fake tree, and stands in for the affinity mask."""

    def __init__(self, root):
        self.root = root
        self.allowed = set()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def add_core(self, *cpus, socket=0, capacity=None):
        self.allowed.update(cpus)
        for cpu in cpus:
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            self.write(f"{folder}/topology/thread_siblings_list", ",".join(map(str, cpus)))
            self.write(f"{folder}/topology/physical_package_id", socket)
            if capacity:
                self.write(f"{folder}/cpu_capacity", capacity)

    def add_cgroups(self, membership, files):
        self.write("proc/self/cgroup", membership)
        for name, text in files.items():
            self.write(f"sys/fs/cgroup/{name}", text)

    def choose(self, threads=None, gpu=None):
        return choose_cpus(threads, gpu, self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(machine.allowed))
    return machine


@pytest.fixture
def ryzen(machine):
    """Has 8 cores. CPUs n and n + 8 share one, and the GPU has no NUMA node."""
    for core in range(8):
        machine.add_core(core, core + 8)
    machine.write(f"sys/bus/pci/devices/{GPU}/numa_node", -1)
    machine.write("sys/devices/system/node/node0/cpulist", "0-15")
    return machine


@pytest.fixture
def server(machine):
    """Has two sockets, each with two NUMA nodes of 4 cores. The GPU is on the last node."""
    for core in range(16):
        machine.add_core(core, core + 16, socket=core // 8)
    for node in range(4):
        first = 4 * node
        cpu_list = f"{first}-{first + 3},{first + 16}-{first + 19}"
        machine.write(f"sys/devices/system/node/node{node}/cpulist", cpu_list)
    machine.write(f"sys/bus/pci/devices/{GPU}/numa_node", 3)
    return machine


def add_intel_hybrid(machine, performance_cores, efficiency_cores):
    first_atom = 2 * performance_cores
    for cpu in range(0, first_atom, 2):
        machine.add_core(cpu, cpu + 1)
    for cpu in range(first_atom, first_atom + efficiency_cores):
        machine.add_core(cpu)
    machine.write("sys/devices/cpu_core/cpus", f"0-{first_atom - 1}")
    machine.write("sys/devices/cpu_atom/cpus", f"{first_atom}-{first_atom + efficiency_cores - 1}")


def test_the_default_is_a_thread_a_core_and_leaves_python_one_beside_a_gpu(ryzen):
    assert ryzen.choose() == list(range(8))
    assert ryzen.choose(gpu=GPU) == list(range(1, 8))


def test_more_threads_take_pythons_core_and_then_siblings(ryzen):
    assert ryzen.choose(0, GPU) == []
    assert ryzen.choose(0) == []
    assert ryzen.choose(3, GPU) == [1, 2, 3]
    assert ryzen.choose(16, GPU) == [*range(1, 8), 0, *range(9, 16), 8]


def test_only_the_affinity_mask_is_used(ryzen):
    ryzen.allowed = {2, 10, 11, 12}
    assert ryzen.choose() == [2, 11, 12]
    assert ryzen.choose(4) == [2, 11, 12, 10]

    ryzen.allowed = {2, 10}
    assert ryzen.choose(gpu=GPU) == []


@pytest.mark.parametrize("missing", [None, "cpu_core", "cpu_atom"])
def test_efficiency_cores_come_last(machine, missing):
    add_intel_hybrid(machine, performance_cores=8, efficiency_cores=8)  # i7-13700K
    if missing:
        (machine.root / f"sys/devices/{missing}/cpus").unlink()
    assert machine.choose(gpu=GPU) == list(range(2, 16, 2))
    assert machine.choose(24) == [*range(0, 16, 2), *range(1, 16, 2), *range(16, 24)]


def test_efficiency_cores_join_in_where_the_others_are_few(machine):
    add_intel_hybrid(machine, performance_cores=2, efficiency_cores=8)  # i7-1255U
    assert machine.choose(gpu=GPU) == [2, *range(4, 12)]

    machine.allowed = {8, 9}
    assert machine.choose() == [8, 9]


def test_arms_little_cores_are_told_by_their_capacity(machine):
    for cpu, capacity in enumerate([414] * 4 + [997] * 2 + [1024] * 2):
        machine.add_core(cpu, capacity=capacity)
    assert machine.choose() == [4, 5, 6, 7]
    assert machine.choose(5) == [4, 5, 6, 7, 0]


def test_workers_prefer_the_gpus_node_and_then_its_socket(server):
    on_socket = [13, 14, 15, 8, 9, 10, 11]
    assert server.choose(gpu=GPU) == on_socket
    assert server.choose(17, GPU) == [*on_socket, *range(8), 12, 29]
    assert server.choose() == list(range(16))


def test_another_socket_serves_where_the_mask_leaves_little_of_the_gpus(server):
    server.allowed = {0, 1, 2, 3, 14, 15}
    assert server.choose(gpu=GPU) == [15, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("membership", "files", "num_alone", "num_beside_gpu"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8, 7),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "200000 50000"}, 4, 2),
        ("0::/", {"cpu.max": "350000 100000"}, 3, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 0),
        ("0::/", {"cpu.max": "1600000 100000"}, 8, 7),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/unseen\n0::/",
            {"cpu,cpuacct/cpu.cfs_quota_us": 500000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            5,
            3,
        ),
        (
            "4:cpuacct,cpu:/a/b",
            {
                "cpu/a/b/cpu.cfs_quota_us": -1,
                "cpu/a/b/cpu.cfs_period_us": 100000,
                "cpu/a/cpu.cfs_quota_us": 300000,
                "cpu/a/cpu.cfs_period_us": 100000,
            },
            3,
            1,
        ),
    ],
)
def test_the_default_stays_within_the_tightest_quota(
    ryzen, membership, files, num_alone, num_beside_gpu
):
    ryzen.add_cgroups(membership, files)
    assert len(ryzen.choose()) == num_alone
    assert len(ryzen.choose(gpu=GPU)) == num_beside_gpu


def test_without_any_file_each_cpu_is_a_core(machine):
    machine.allowed = {0, 1, 2}
    assert machine.choose() == [0, 1, 2]
    assert machine.choose(gpu=GPU) == [1, 2]


def test_too_many_threads_are_refused_with_a_number_that_works(ryzen):
    with pytest.raises(NtxError, match="--threads 17 is more .* --threads 16 or less"):
        ryzen.choose(17)
    with pytest.raises(NtxError, match="--threads -1 is negative"):
        ryzen.choose(-1)

    ryzen.add_cgroups("0::/", {"cpu.max": "250000 100000"})
    with pytest.raises(NtxError, match="--threads 3 .* quota of 2.5 CPUs.* --threads 2 or less"):
        ryzen.choose(3, GPU)
    assert ryzen.choose(2, GPU) == [1, 2]


def test_this_machines_default_is_within_its_mask():
    cpus = choose_cpus(None, None)
    assert cpus
    assert set(cpus) <= os.sched_getaffinity(0)
