"""Spreads reads over mirrors, which are copies of the same files on several drives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ntx_gds.io.reader import Memory, PendingPiece, Reader
from ntx_gds.report import Reporter

# A drive has few pieces in flight, so that a slow one cannot hold all the inner reader's threads.
_MAX_PIECES_PER_DRIVE = 4


class MirrorCopy(NamedTuple):
    """One copy of a model's files, and the measured rate of its drive."""

    paths: Mapping[Path, Path]  # by the original's path
    gb_s: float


class _Drive:
    def __init__(self, copy: MirrorCopy) -> None:
        self.copy = copy
        self.queued_bytes = 0
        self.threads = ThreadPoolExecutor(_MAX_PIECES_PER_DRIVE, "mirror")

    def time_to_finish(self, nbytes: int) -> float:
        """Returns the nanoseconds in which it would read its queue and then so many more bytes."""
        return (self.queued_bytes + nbytes) / self.copy.gb_s


def open_mirrored(
    opener: Callable[[Mapping[Path, int]], Reader[Memory]],
    files: Mapping[Path, int],
    copies: Sequence[MirrorCopy],
    reporter: Reporter,
) -> Reader[Memory]:
    """Returns a reader that takes the paths of `files`, and reads from all their copies.

    `opener` opens a plain reader on files of given sizes. `copies` is empty, or includes the
    original.
    """
    if not copies:
        return opener(files)
    all_files = dict(files)
    for copy in copies:
        for path, size in files.items():
            all_files[copy.paths[path]] = size
    return _MirroredReader(opener(all_files), all_files, copies, reporter)


class _MirroredReader(Reader[Memory]):
    """Gives each piece to the drive that would finish it first.

    So a slow drive gets only what it can read in time. A drive that fails is dropped.
    """

    def __init__(
        self,
        inner: Reader[Memory],
        files: Mapping[Path, int],
        copies: Sequence[MirrorCopy],
        reporter: Reporter,
    ) -> None:
        super().__init__(files, "buffered", reporter)  # These descriptors only watch for changes.
        self.path = inner.path
        self._inner = inner
        self._reporter = reporter
        self._drives = [_Drive(copy) for copy in copies]
        self._working_drives = list(self._drives)
        self._lock = threading.Lock()

    def register(self, memory: Memory) -> None:
        self._inner.register(memory)

    def close(self) -> None:
        super().close()
        for drive in self._drives:
            drive.threads.shutdown()
        self._inner.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Memory, out_offset: int
    ) -> PendingPiece:
        with self._lock:
            drive = min(self._working_drives, key=lambda drive: drive.time_to_finish(nbytes))
            drive.queued_bytes += nbytes
        future = drive.threads.submit(self._read, drive, path, offset, nbytes, out, out_offset)

        def wait() -> int:
            bytes_read = future.result()
            if bytes_read:
                return bytes_read
            retry = self._start_piece(path, offset, nbytes, out, out_offset)
            return retry()

        return wait

    def _read(
        self, drive: _Drive, path: Path, offset: int, nbytes: int, out: Memory, out_offset: int
    ) -> int:
        """Reads a piece from one drive, and blocks. Returns 0 if another drive must read it."""
        if drive not in self._working_drives:
            return 0
        copy_path = drive.copy.paths[path]
        read = self._new_read(copy_path)
        read.add(
            lambda: self._inner._start_piece(copy_path, offset, nbytes, out, out_offset), nbytes
        )
        read.drain()
        problem = "it changed" if read.file_changed else read.problem

        with self._lock:
            drive.queued_bytes -= nbytes
            if not problem:
                return nbytes
            if self._working_drives == [drive]:
                raise RuntimeError(f"no copy is left after {copy_path} ({problem})")
            if drive in self._working_drives:
                self._working_drives.remove(drive)
                self._reporter.warn(
                    f"The copy {copy_path} is dropped ({problem}). "
                    "The others take its reads, more slowly."
                )
        return 0
