"""Divides the machine's CPUs between a server and the benchmark's client."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.native.cpus import choose_cpus

_CPU_FOLDER = "sys/devices/system/cpu"


@dataclass(frozen=True)
class Cores:
    """Names the CPUs that the servers may use, and those that the client may."""

    server_cpus: list[int]
    client_cpus: list[int]
    num_physical: int  # The servers' CPUs are on so many physical cores.

    def describe(self) -> str:
        return (
            f"The servers get {len(self.server_cpus)} CPUs on {self.num_physical} physical cores "
            f"({_cpu_list(self.server_cpus)}). The client gets {_cpu_list(self.client_cpus)}"
        )

    def prefix(self) -> list[str]:
        """Returns a prefix that holds a command to the servers' CPUs."""
        return ["taskset", "--cpu-list", _cpu_list(self.server_cpus)]

    @contextmanager
    def client_held(self) -> Iterator[None]:
        """Holds this thread, and the threads that it starts meanwhile, to the client's CPUs."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.client_cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)


def divide_cores(num_cpus: int | None, root: Path = Path("/")) -> Cores:
    """Gives the servers `num_cpus` CPUs, or all with None.

    Each has a physical core of its own, as far as there are cores. The client gets the other
    cores. If there are none, it gets the servers' SMT siblings, or else shares their CPUs.
    """
    allowed = sorted(os.sched_getaffinity(0))
    server_cpus = sorted(choose_cpus(num_cpus, None, root)) if num_cpus else allowed
    server_cores = {_core_of(cpu, root) for cpu in server_cpus}
    spare_cpus = [cpu for cpu in allowed if cpu not in server_cpus]
    on_other_cores = [cpu for cpu in spare_cpus if _core_of(cpu, root) not in server_cores]
    return Cores(server_cpus, on_other_cores or spare_cpus or allowed, len(server_cores))


def _core_of(cpu: int, root: Path) -> str:
    """Returns a name that the CPUs of one physical core share."""
    siblings = root / _CPU_FOLDER / f"cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text().strip() if siblings.exists() else str(cpu)


def _cpu_list(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))
