"""The host's memory: how much we may have, and page-aligned pieces of it."""

import contextlib
import errno
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array

# Limit files, the usage file, and the keys of memory.stat that count reclaimable page cache.
_CGROUP_V2 = (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def host_array(nbytes: int) -> Array:
    """Bytes that cost nothing until they are touched. Huge pages make them ten times quicker to pin."""
    try:
        memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        raise
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTFORK)  # a child process would make pinned pages copy-on-write
    return np.frombuffer(memory, np.uint8)[:nbytes]


def available_ram(root: Path = Path("/")) -> int:
    """What we can take without swapping or meeting a cgroup's limit. Reclaimable page cache counts as free."""
    return min([1024 * _numbers(root / "proc/meminfo")["MemAvailable:"], *_cgroup_headroom(root)])


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, cache_keys = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            stat = _numbers(folder / "memory.stat")
            used = int(_text(folder / usage) or 0) - sum(stat.get(key, 0) for key in cache_keys)
            yield from (
                max(int(text) - used, 0)
                for name in limits
                if (text := _text(folder / name)).isdigit()
            )


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _numbers(path: Path) -> dict[str, int]:
    return {
        words[0]: int(words[1])
        for line in _text(path).splitlines()
        if len(words := line.split()) > 1
    }
