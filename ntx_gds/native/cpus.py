"""Chooses the CPUs on which the native threads run."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ntx_gds.errors import NtxError
from ntx_gds.io.sysfs import own_cgroups, read_text

# With fewer preferred cores than this, the default takes the next best kind as well.
_MIN_PREFERRED_CORES = 4
# An Arm core with less than this share of the largest core's capacity is an efficiency core.
_MIN_PERFORMANCE_CAPACITY = 0.75
# Beside a GPU, Python takes this many CPUs of a quota. Its main thread spins while it waits for the
# GPU, and its other threads run meanwhile.
_PYTHON_QUOTA = 1.25

_CPU_FOLDER = "sys/devices/system/cpu"


class _Core(NamedTuple):
    """Describes a physical core. Cores sort from the best to the worst."""

    is_efficiency: bool
    is_off_socket: bool  # It is on another socket than the GPU.
    is_off_node: bool  # It is on another NUMA node than the GPU.
    cpus: list[int]  # These are its hardware threads that we may use.


def choose_cpus(threads: int | None, pci_bus_id: str | None, root: Path = Path("/")) -> list[int]:
    """Returns a CPU for each thread, the best first. `threads` is None for the default.

    With a GPU's bus id these are the workers beside that GPU. The default then leaves Python a
    core, and may be empty. Without one they are all threads of the CPU backend, the caller too.
    """
    allowed = os.sched_getaffinity(0)
    quota = min(_cgroup_quotas(root), default=math.inf)
    if threads is not None:
        _check_threads(threads, len(allowed), quota)

    cores = _read_cores(root, allowed, pci_bus_id)
    default_cores = _default_cores(cores)
    python_core = default_cores.pop(0) if pci_bus_id else None
    if threads is not None:
        return _all_in_order(cores, python_core)[:threads]

    cpus = [core.cpus[0] for core in default_cores]
    if quota >= len(allowed):
        return cpus
    if pci_bus_id:
        return cpus[: max(math.floor(quota - _PYTHON_QUOTA), 0)]
    return cpus[: max(math.floor(quota), 1)]


def _check_threads(threads: int, num_allowed: int, quota: float) -> None:
    if threads < 0:
        raise NtxError(f"--threads {threads} is negative. Pass 0 or more, or leave it out.")
    if quota < num_allowed and threads > max(quota, 1):
        raise NtxError(
            f"--threads {threads} is more than this process's cgroup quota of {quota:g} CPUs. "
            f"Pass --threads {max(math.floor(quota), 1)} or less, or raise the quota."
        )
    if threads > num_allowed:
        raise NtxError(
            f"--threads {threads} is more than the CPUs that this process may use. "
            f"Pass --threads {num_allowed} or less, or leave it out."
        )


def _default_cores(cores: list[_Core]) -> list[_Core]:
    """Leaves out efficiency cores and other sockets, unless too few cores would remain."""
    performance = [core for core in cores if not core.is_efficiency]
    on_socket = [core for core in performance if not core.is_off_socket]
    for preferred in (on_socket, performance):
        if len(preferred) >= _MIN_PREFERRED_CORES:
            return preferred
    return list(cores)


def _all_in_order(cores: list[_Core], python_core: _Core | None) -> list[int]:
    """Lists a CPU of each performance core, then their siblings, and then the efficiency cores."""
    ranked = []
    for core_rank, core in enumerate(cores):
        for sibling_rank, cpu in enumerate(core.cpus):
            rank = (core.is_efficiency, sibling_rank, core == python_core, core_rank)
            ranked.append((rank, cpu))
    return [cpu for _, cpu in sorted(ranked)]


def _read_cores(root: Path, allowed: set[int], pci_bus_id: str | None) -> list[_Core]:
    """Returns the physical cores that have an allowed CPU, the best first."""
    efficiency_cpus = _efficiency_cpus(root, allowed)
    node_cpus = _gpu_node_cpus(root, pci_bus_id) or allowed
    gpu_sockets = {_socket_of(root, cpu) for cpu in node_cpus}

    cores = []
    unseen = set(allowed)
    while unseen:
        cpu = min(unseen)
        siblings = _read_cpu_list(root / _CPU_FOLDER / f"cpu{cpu}/topology/thread_siblings_list")
        core = _Core(
            is_efficiency=cpu in efficiency_cpus,
            is_off_socket=_socket_of(root, cpu) not in gpu_sockets,
            is_off_node=cpu not in node_cpus,
            cpus=sorted({cpu} | (siblings & unseen)),
        )
        cores.append(core)
        unseen.difference_update(core.cpus)
    return sorted(cores)


def _efficiency_cpus(root: Path, allowed: set[int]) -> set[int]:
    # Intel's low-power cores can be missing from cpu_atom, so cpu_core is the better list.
    intel_performance = _read_cpu_list(root / "sys/devices/cpu_core/cpus")
    if intel_performance:
        return allowed - intel_performance
    intel_efficiency = _read_cpu_list(root / "sys/devices/cpu_atom/cpus")
    if intel_efficiency:
        return intel_efficiency

    capacities = {}
    for cpu in allowed:
        capacity = read_text(root / _CPU_FOLDER / f"cpu{cpu}/cpu_capacity")
        if capacity.isdigit():
            capacities[cpu] = int(capacity)
    threshold = _MIN_PERFORMANCE_CAPACITY * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < threshold}


def _gpu_node_cpus(root: Path, pci_bus_id: str | None) -> set[int]:
    """Returns the CPUs of the GPU's NUMA node, or none if that is not known."""
    if not pci_bus_id:
        return set()
    node = read_text(root / "sys/bus/pci/devices" / pci_bus_id / "numa_node")
    return _read_cpu_list(root / f"sys/devices/system/node/node{node}/cpulist")


def _socket_of(root: Path, cpu: int) -> str:
    return read_text(root / _CPU_FOLDER / f"cpu{cpu}/topology/physical_package_id")


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """Yields the quota, in CPUs, of our cgroup and of each ancestor that has one."""
    for folder, is_version_1 in own_cgroups(root, "cpu"):
        if is_version_1:
            quota_us = read_text(folder / "cpu.cfs_quota_us")
            period_us = read_text(folder / "cpu.cfs_period_us")
        else:
            quota_us, _, period_us = read_text(folder / "cpu.max").partition(" ")
        # Without a quota, the file is missing or says "max" or "-1".
        if quota_us.isdigit() and period_us.isdigit():
            yield int(quota_us) / int(period_us)


def _read_cpu_list(path: Path) -> set[int]:
    """Reads a list such as "0-3,8". A missing file is an empty list."""
    cpus: set[int] = set()
    for span in read_text(path).split(","):
        first, _, last = span.partition("-")
        if first.isdigit():
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus
