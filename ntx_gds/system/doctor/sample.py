"""Chooses the file that the live read reads."""

import errno
import mmap
import os
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.sizes import MIB

FULL_BYTES = 256 * MIB
MIN_BYTES = MIB
_LARGE_BYTES = 64 * MIB  # a smaller file gives a poor measure of speed
_CHUNK_BYTES = 16 * MIB
_MAX_ENTRIES = 5000
_SEARCH_S = 0.5
_WRITE_S = 1.0


@dataclass(frozen=True)
class Sample:
    path: Path
    descriptor: int | None = None  # keeps an unnamed file alive

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


def choose_sample(path: Path, scratch_bytes: int) -> Sample | None:
    """`path` itself, a large file near it, an unnamed file of up to `scratch_bytes`, or a small file near it."""
    if _usable_bytes(path):
        return Sample(path)
    folder = path if path.is_dir() else path.parent
    sizes = {file: size for file in _files_under(folder) if (size := _usable_bytes(file))}
    best = max(sizes, key=lambda file: (sizes[file] >= _LARGE_BYTES, file.suffix == ".gguf", sizes[file]), default=None)
    if best and sizes[best] >= _LARGE_BYTES:
        return Sample(best)
    return _unnamed_file(folder, scratch_bytes) or (Sample(best) if best else None)


def _usable_bytes(path: Path) -> int:
    """The size of a readable file without holes, which are read without touching the drive; else 0."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size < MIN_BYTES:
            return 0
        with path.open("rb", buffering=0) as file:
            return status.st_size if file.seek(0, os.SEEK_HOLE) >= status.st_size else 0
    except OSError:
        return 0


def _files_under(folder: Path) -> Iterator[Path]:
    """Breadth first, within one file system, for a moment only."""
    deadline, entries_left = time.monotonic() + _SEARCH_S, _MAX_ENTRIES
    folders, device = deque([folder]), folder.stat().st_dev
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                entries_left -= 1
                if entries_left < 0 or time.monotonic() > deadline:
                    return
                if entry.is_dir(follow_symlinks=False):
                    if entry.stat().st_dev == device:
                        folders.append(Path(entry.path))
                elif entry.is_file(follow_symlinks=False) and entry.stat().st_dev == device:
                    yield Path(entry.path)


def _unnamed_file(folder: Path, nbytes: int) -> Sample | None:
    """The kernel frees it when this process ends, however it ends."""
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:
        return None
    with suppress(OSError):
        space = os.fstatvfs(descriptor)
        if _fill(descriptor, min(nbytes, space.f_bavail * space.f_frsize // 4) // MIB * MIB) >= MIN_BYTES:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            return Sample(Path(f"/proc/{os.getpid()}/fd/{descriptor}"), descriptor)
    os.close(descriptor)
    return None


def _fill(descriptor: int, nbytes: int) -> int:
    written, deadline = 0, time.monotonic() + _WRITE_S
    while written < nbytes and (not written or time.monotonic() < deadline):
        written += os.write(descriptor, os.urandom(min(_CHUNK_BYTES, nbytes - written)))
        os.fsync(descriptor)
    return written


def reads_direct(path: Path) -> bool | None:
    """Whether an O_DIRECT read of the file works."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            with mmap.mmap(-1, mmap.PAGESIZE) as aligned:
                return os.preadv(descriptor, [aligned], 0) > 0
        finally:
            os.close(descriptor)
    except OSError as error:
        return False if error.errno in (errno.EINVAL, errno.EOPNOTSUPP) else None
