"""Shares reads among copies of the same files on several drives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ntx_gds.io.reader import Memory, Read, Reader
from ntx_gds.report import Reporter

_PIECES_IN_FLIGHT = (
    4  # on one drive. Few, so that a slow one cannot hold all of the inner reader's threads
)


class Copy(NamedTuple):
    paths: Mapping[Path, Path]  # by the original's path
    gb_s: float


@dataclass(eq=False)
class _Drive:
    copy: Copy
    queued_bytes: int = 0
    threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(_PIECES_IN_FLIGHT, "mirror")
    )


def with_copies(files: Mapping[Path, int], copies: Sequence[Copy]) -> dict[Path, int]:
    return {**files, **{copy.paths[path]: size for copy in copies for path, size in files.items()}}


def open_mirrored(
    opener: Callable[[Mapping[Path, int]], Reader[Memory]],
    files: Mapping[Path, int],
    copies: Sequence[Copy],
    reporter: Reporter,
) -> Reader[Memory]:
    """`copies` is empty, or includes the original."""
    if not copies:
        return opener(files)
    everything = with_copies(files, copies)
    return _MirroredReader(opener(everything), everything, copies, reporter)


class _MirroredReader(Reader[Memory]):
    """Each piece goes to the drive that would finish it first, so a slow drive gets only what it can do in time."""

    def __init__(
        self,
        inner: Reader[Memory],
        files: Mapping[Path, int],
        copies: Sequence[Copy],
        reporter: Reporter,
    ) -> None:
        super().__init__(files, "buffered", reporter)  # these descriptors only watch for changes
        self.path, self._inner, self._reporter = inner.path, inner, reporter
        self._drives = [_Drive(copy) for copy in copies]
        self._working, self._lock = list(self._drives), threading.Lock()

    def register(self, memory: Memory) -> None:
        self._inner.register(memory)

    def close(self) -> None:
        super().close()
        for drive in self._drives:
            drive.threads.shutdown()
        self._inner.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Memory, at: int
    ) -> Callable[[], int]:
        with self._lock:
            drive = min(
                self._working, key=lambda each: (each.queued_bytes + nbytes) / each.copy.gb_s
            )
            drive.queued_bytes += nbytes
        done = drive.threads.submit(self._read, drive, path, offset, nbytes, out, at)
        return lambda: done.result() or self._start_piece(path, offset, nbytes, out, at)()

    def _read(
        self, drive: _Drive, path: Path, offset: int, nbytes: int, out: Memory, at: int
    ) -> int:
        """Returns 0 if another drive must read the piece."""
        if drive not in self._working:
            return 0
        own = drive.copy.paths[path]
        read = Read(own, self._stamps[own], self._descriptors[own])
        read.add(lambda: self._inner._start_piece(own, offset, nbytes, out, at), nbytes)
        read.drain()
        problem = "it changed" if read.file_changed else read.problem
        with self._lock:
            drive.queued_bytes -= nbytes
            if problem and self._working == [drive]:
                raise RuntimeError(f"no copy is left after {own} ({problem})")
            if problem and drive in self._working:
                self._working.remove(drive)
                self._reporter.warn(
                    f"The copy {own} is dropped ({problem}). The others take its reads, more slowly."
                )
        return 0 if problem else nbytes
