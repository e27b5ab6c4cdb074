"""Counts how much of a file is in the page cache, and evicts it from there."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np

from ntx_gds.sizes import ceil_div

_RAM_FILE_SYSTEMS = ("tmpfs", "ramfs")


def evict(path: Path) -> None:
    """Drops the file from the page cache, except for pages that a process has mapped."""
    with path.open("rb") as file:
        os.fdatasync(file.fileno())  # Dirty pages would stay.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path: Path) -> int | None:
    """Returns the size of the file's pages that are cached, and reads none of them.

    It is None for a file that lives in RAM. It is also None for another user's read-only file, of
    which Linux reports every page as cached.
    """
    may_ask = path.stat().st_uid == os.geteuid() or os.access(path, os.W_OK)
    if not may_ask or _file_system(path) in _RAM_FILE_SYSTEMS:
        return None

    mapping = np.memmap(path, mode="r")
    page_states = np.zeros(ceil_div(mapping.nbytes, mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    if mincore(mapping.ctypes.data, mapping.nbytes, page_states.ctypes.data):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(path))
    return int(np.count_nonzero(page_states & 1)) * mmap.PAGESIZE


def _file_system(path: Path) -> str:
    command = ["stat", "--file-system", "--format=%T", str(path)]
    return subprocess.check_output(command, text=True).strip()
