"""Reads the kernel's files under /proc and /sys, any of which may be missing."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Cgroup(NamedTuple):
    folder: Path
    is_version_1: bool


def read_text(path: Path) -> str:
    """Returns a file's text without surrounding whitespace, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def own_cgroups(root: Path, controller: str) -> Iterator[Cgroup]:
    """Yields our cgroup and its ancestors, in every hierarchy that may have this controller."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_1 = bool(controllers)
        if is_version_1 and controller not in controllers.split(","):
            continue
        # Version 1's folder is "cpu,cpuacct" or the like, and each controller's name links to it.
        mount = root / "sys/fs/cgroup" / controllers
        if not mount.exists():
            mount = root / "sys/fs/cgroup" / controller

        own_cgroup = Path(path.lstrip("/"))
        for cgroup in (own_cgroup, *own_cgroup.parents):
            yield Cgroup(mount / cgroup, is_version_1)
