"""Allocates page-aligned host memory, and finds out how much of it we may have."""

import contextlib
import errno
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.io.sysfs import own_cgroups, read_text
from ntx_gds.sizes import GIB, KIB, MIB

PROCESS_BYTES = 2 * GIB  # A process takes up to this much RAM beyond its budget.
# An automatic budget leaves other programs a share of all RAM, and at least this much.
_MIN_LEFT_BYTES = 2 * GIB
_LEFT_SHARE = 0.1

_TOUCH_PIECE_BYTES = 8 * MIB
_MAX_TOUCH_THREADS = 16


class Ram(NamedTuple):
    """Says how many bytes of RAM there are for us, within the machine and any cgroup's limit.

    We can take `available` bytes without swapping. Reclaimable page cache counts as available.
    """

    total: int
    available: int

    def automatic_budget(self, num_processes: int = 1) -> int:
        """Returns the budget for each of so many processes that leaves a desktop usable."""
        left_bytes = max(_MIN_LEFT_BYTES, math.ceil(_LEFT_SHARE * self.total))
        share = (self.available - left_bytes) // num_processes
        return max(share - PROCESS_BYTES, 0)


class _CgroupFiles(NamedTuple):
    """The names that one version of cgroups uses."""

    limits: tuple[str, ...]
    usage: str
    page_cache_keys: tuple[str, ...]  # These keys of memory.stat count reclaimable page cache.


_CGROUP_V1 = _CgroupFiles(
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    page_cache_keys=("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles(
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    page_cache_keys=("active_file", "inactive_file"),
)


def host_array(nbytes: int) -> Array:
    """Returns page-aligned bytes, which take no RAM until they are touched."""
    try:
        memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        raise
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Huge pages are ten times quicker to pin.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTFORK)  # A child process would make pinned pages copy-on-write.
    return np.frombuffer(memory, np.uint8)[:nbytes]


def touch(memory: Array) -> None:
    """Faults in a new `host_array` on several threads, which makes pinning it ten times quicker."""

    def touch_piece(start: int) -> None:
        # An assignment of over 500 elements releases the GIL.
        memory[start : start + _TOUCH_PIECE_BYTES : mmap.PAGESIZE] = 0

    num_threads = min(len(os.sched_getaffinity(0)), _MAX_TOUCH_THREADS)
    with ThreadPoolExecutor(num_threads, thread_name_prefix="touch") as threads:
        list(threads.map(touch_piece, range(0, memory.nbytes, _TOUCH_PIECE_BYTES)))


def read_ram(root: Path = Path("/")) -> Ram:
    """Returns the tightest of the machine's and the cgroups' figures."""
    limits = [_machine_ram(root), *_cgroup_ram(root)]
    total = min(limit.total for limit in limits)
    available = min(limit.available for limit in limits)
    return Ram(total, available)


def available_ram() -> int:
    return read_ram().available


def _machine_ram(root: Path) -> Ram:
    """Leaves out NUMA nodes that have no CPU. On Grace, Linux lists each GPU's VRAM as one."""
    meminfo = _read_table(root / "proc/meminfo")
    total_kib = meminfo["MemTotal:"]
    available_kib = meminfo["MemAvailable:"]
    for cpu_list in root.glob("sys/devices/system/node/node*/cpulist"):
        if not read_text(cpu_list):
            # Here each line starts with "Node" and the node's number.
            node_meminfo = _read_table(cpu_list.with_name("meminfo"), key_column=2)
            total_kib -= node_meminfo.get("MemTotal:", 0)
            available_kib -= node_meminfo.get("MemFree:", 0)
    return Ram(KIB * total_kib, KIB * max(available_kib, 0))


def _cgroup_ram(root: Path) -> Iterator[Ram]:
    """Yields each memory limit of our cgroup and its ancestors, with what is left under it."""
    for folder, is_version_1 in own_cgroups(root, "memory"):
        names = _CGROUP_V1 if is_version_1 else _CGROUP_V2
        stat = _read_table(folder / "memory.stat")
        page_cache = sum(stat.get(key, 0) for key in names.page_cache_keys)
        used = int(read_text(folder / names.usage) or 0) - page_cache
        for name in names.limits:
            limit = read_text(folder / name)
            if limit.isdigit():  # Otherwise it is "max", or the file is missing.
                yield Ram(total=int(limit), available=max(int(limit) - used, 0))


def _read_table(path: Path, key_column: int = 0) -> dict[str, int]:
    """Reads lines that each have a key, and then a number."""
    table = {}
    for line in read_text(path).splitlines():
        words = line.split()[key_column:]
        if len(words) > 1:
            table[words[0]] = int(words[1])
    return table
