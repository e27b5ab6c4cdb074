"""Spreads reads over mirrors, which are copies of the same files on several drives."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.io.compare import MismatchError, compare_files, settled_stamp
from ntx_gds.io.reader import Memory, PendingPiece, Read, Reader
from ntx_gds.modelfile.open_file import FileChangedError, OpenFiles, Stamp
from ntx_gds.report import Reporter

# A drive has few pieces in flight, so that a slow one cannot hold all the inner reader's threads.
_MAX_PIECES_PER_DRIVE = 4


class NoCopyLeftError(RuntimeError):
    """Reports that the last working copy has failed too."""


class MirrorCopy:
    """One copy of a model's files, and the measured rate of its drive.

    Args:
        files: The copy's files, each under the path of its original.
        compared_stamps: The stamp that each of them had when it matched its original, under the
            same path. The original itself has none.
    """

    def __init__(
        self, files: OpenFiles, gb_s: float, compared_stamps: Mapping[Path, Stamp] | None = None
    ) -> None:
        self.files = files
        self.gb_s = gb_s
        self.compared_stamps = dict(compared_stamps or {})
        self.warned = threading.Lock()  # The first reader that drops this copy takes it for good.
        self._comparing = threading.Lock()  # The readers that share this copy compare it once.

    def needs_comparing(self, path: Path) -> bool:
        """Tells whether a file has a new stamp. Raises NtxError if its samples show a change."""
        if not self.compared_stamps:
            return False
        stamp = self.files[path].check_unchanged()
        return stamp != self.compared_stamps[path]

    def compare_again(self, originals: OpenFiles, stop: threading.Event) -> None:
        """Compares the files that need it, unless it is stopped. Raises NtxError if one differs."""
        with self._comparing:
            for path, file in self.files.items():
                stamp = settled_stamp(file)
                if stamp == self.compared_stamps[path]:
                    continue
                with closing(compare_files(originals[path], file)) as chunks:
                    for _ in chunks:
                        if stop.is_set():
                            return
                self.compared_stamps[path] = stamp


class MirrorSet:
    """Keeps the copies from which one reader may read. Any thread may use it.

    A copy that fails or changes is dropped, with one warning. A mirror with a new stamp may have
    been merely touched or renamed, or written to between its samples. It gets no reads until a
    thread has compared all of it with the original again.

    Args:
        on_change: Is told a copy's index, and whether it now works. It must not call this object.
    """

    def __init__(
        self,
        originals: OpenFiles,
        copies: Sequence[MirrorCopy],
        reporter: Reporter,
        on_change: Callable[[int, bool], None] = lambda index, is_working: None,
    ) -> None:
        self._originals = originals
        self._copies = copies
        self._reporter = reporter
        self._on_change = on_change
        self._working = list(copies)
        self._lock = threading.Lock()
        self._comparer = ThreadPoolExecutor(1, "compare")
        self._closing = threading.Event()

    def working(self) -> list[MirrorCopy]:
        """Lists the copies that may be read now. There is always one."""
        with self._lock:
            return list(self._working)

    def vet(self, copy: MirrorCopy, path: Path, problem: str | None) -> bool:
        """Tells whether a piece that was just read from a copy is good. `problem` is its failure.

        If not, the copy no longer works, and another must read the piece. Raises NoCopyLeftError if
        there is no other.
        """
        copy_path = copy.files[path].path
        try:
            if copy.needs_comparing(path):
                if self._withdraw(copy, copy_path, "it may have changed"):
                    self._comparer.submit(self._compare_again, copy, copy_path)
                return False
        except NtxError as error:
            problem = _describe(error)
        if not problem:
            return True
        if self._withdraw(copy, copy_path, problem):
            self._warn_dropped(copy, copy_path, problem)
        return False

    def close(self) -> None:
        """Stops any comparison, and waits for its thread."""
        self._closing.set()
        self._comparer.shutdown(cancel_futures=True)

    def _withdraw(self, copy: MirrorCopy, copy_path: Path, problem: str) -> bool:
        """Gives a copy no more reads. Returns False if another thread has already done so."""
        with self._lock:
            if self._working == [copy]:
                raise NoCopyLeftError(f"no copy is left after {copy_path} ({problem})")
            if copy not in self._working:
                return False
            self._working.remove(copy)
            self._on_change(self._copies.index(copy), False)
            return True

    def _compare_again(self, copy: MirrorCopy, copy_path: Path) -> None:
        """Takes a withdrawn copy back if its files still match. It runs on its own thread."""
        try:
            copy.compare_again(self._originals, self._closing)
        except NtxError as error:
            self._warn_dropped(copy, copy_path, _describe(error))
            return
        with self._lock:
            self._working.append(copy)
            self._on_change(self._copies.index(copy), True)

    def _warn_dropped(self, copy: MirrorCopy, copy_path: Path, problem: str) -> None:
        if not copy.warned.acquire(blocking=False):
            return
        self._reporter.warn(
            f"The copy {copy_path} is dropped ({problem}). The others take its reads, more slowly."
        )


class _Drive:
    def __init__(self, copy: MirrorCopy) -> None:
        self.copy = copy
        self.queued_bytes = 0
        self.threads = ThreadPoolExecutor(_MAX_PIECES_PER_DRIVE, "mirror")

    def time_to_finish(self, nbytes: int) -> float:
        """Returns the nanoseconds in which it would read its queue and then so many more bytes."""
        return (self.queued_bytes + nbytes) / self.copy.gb_s


def open_mirrored(
    opener: Callable[[OpenFiles], Reader[Memory]],
    files: OpenFiles,
    copies: Sequence[MirrorCopy],
    reporter: Reporter,
) -> Reader[Memory]:
    """Returns a reader that takes the paths of `files`, and reads from all their copies.

    `opener` opens a plain reader. `copies` is empty, or includes the original.
    """
    if not copies:
        return opener(files)
    all_files = {file.path: file for copy in copies for file in copy.files.values()}
    return _MirroredReader(opener(all_files), files, copies, reporter)


class _MirroredReader(Reader[Memory]):
    """Gives each piece to the drive that would finish it first.

    So a slow drive gets only what it can read in time. `MirrorSet` says which drives work.
    """

    def __init__(
        self,
        inner: Reader[Memory],
        files: OpenFiles,
        copies: Sequence[MirrorCopy],
        reporter: Reporter,
    ) -> None:
        super().__init__(files, "buffered", reporter)
        self.path = inner.path
        self._inner = inner
        self._drives = {copy: _Drive(copy) for copy in copies}
        self._mirror_set = MirrorSet(files, copies, reporter)
        self._lock = threading.Lock()

    def register(self, memory: Memory) -> None:
        self._inner.register(memory)

    def close(self) -> None:
        super().close()
        for drive in self._drives.values():
            drive.threads.shutdown()
        self._mirror_set.close()
        self._inner.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Memory, out_offset: int
    ) -> PendingPiece:
        working_drives = [self._drives[copy] for copy in self._mirror_set.working()]
        with self._lock:
            drive = min(working_drives, key=lambda drive: drive.time_to_finish(nbytes))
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
        file = drive.copy.files[path]
        read = Read(file)
        try:
            if drive.copy not in self._mirror_set.working():
                return 0
            read.add(
                lambda: self._inner._start_piece(file.path, offset, nbytes, out, out_offset), nbytes
            )
            read.drain()
        finally:
            with self._lock:
                drive.queued_bytes -= nbytes
        return nbytes if self._mirror_set.vet(drive.copy, path, read.problem) else 0


def _describe(error: NtxError) -> str:
    """Returns why a copy is dropped, without the remedy for an error that stops a run."""
    if isinstance(error, FileChangedError):
        return "it changed"
    if isinstance(error, MismatchError):
        return f"it differs {error.where}"
    return str(error).rstrip(".")
