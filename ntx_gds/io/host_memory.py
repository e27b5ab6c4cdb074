"""Allocates page-aligned host memory, and finds out how much of it we may have."""

import contextlib
import errno
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.sizes import KIB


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


def available_ram(root: Path = Path("/")) -> int:
    """Returns the bytes that we can take without swapping or meeting a cgroup's limit.

    Reclaimable page cache counts as free.
    """
    machine_bytes = KIB * _read_table(root / "proc/meminfo")["MemAvailable:"]
    return min([machine_bytes, *_cgroup_headroom(root)])


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Yields the bytes that are left under each memory limit of our cgroup and its ancestors."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names = _CGROUP_V1 if controllers else _CGROUP_V2
        own_cgroup = Path(path.lstrip("/"))
        for cgroup in (own_cgroup, *own_cgroup.parents):
            folder = root / "sys/fs/cgroup" / controllers / cgroup
            stat = _read_table(folder / "memory.stat")
            page_cache = sum(stat.get(key, 0) for key in names.page_cache_keys)
            used = int(_read_text(folder / names.usage) or 0) - page_cache
            for name in names.limits:
                limit = _read_text(folder / name)
                if limit.isdigit():  # Otherwise it is "max", or the file is missing.
                    yield max(int(limit) - used, 0)


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, int]:
    """Reads lines that each start with a key and a number."""
    table = {}
    for line in _read_text(path).splitlines():
        words = line.split()
        if len(words) > 1:
            table[words[0]] = int(words[1])
    return table
