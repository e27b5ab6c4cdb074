"""Reading ranges of model files, many pieces at a time, and past the page cache where that works."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Generic, Literal, TypeVar

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import host_array
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB, round_up

IOPath = Literal["gds", "direct", "buffered"]
IOChoice = Literal["auto", "gds", "direct", "buffered"]
Memory = TypeVar("Memory")

ALIGNMENT = 4096  # of offsets, lengths and addresses, for O_DIRECT and cuFile
READ_THREADS = 8
PIECE_BYTES = 16 * MIB


class Read:
    """Pieces in flight. Their memory must stay alive until `wait` has ended."""

    def __init__(self, path: Path, stamp: tuple[int, int], descriptor: int) -> None:
        self._path, self._stamp, self._descriptor = path, stamp, descriptor
        self._pieces: list[tuple[Callable[[], int], int]] = []
        self.problem: str | None = None

    def add(self, start: Callable[[], Callable[[], int]], nbytes: int) -> None:
        try:
            self._pieces.append((start(), nbytes))
        except (OSError, RuntimeError) as error:
            self.problem = _reason(error)

    @property
    def in_flight(self) -> bool:
        return bool(self._pieces)

    @property
    def file_changed(self) -> bool:
        return _stamp(self._descriptor) != self._stamp

    def drain(self) -> None:
        """Waits for every piece, whether or not it fails."""
        while self._pieces:
            result, expected = self._pieces.pop()
            try:
                if (got := result()) < expected:
                    self.problem = f"got {got} bytes of {expected}"
            except (OSError, RuntimeError) as error:
                self.problem = _reason(error)

    def wait(self) -> None:
        self.drain()
        if self.file_changed:
            raise NtxError(
                f"{self._path} changed or shrank while it was in use. Restore the file and run again."
            )
        if self.problem:
            raise NtxError(
                f"Reading {self._path} failed: {self.problem}. Check the drive and the file."
            )


class Reader(ABC, Generic[Memory]):
    """Reads ignore streams: wait on the host for whatever still uses the memory."""

    path: IOPath

    def __init__(self, files: Mapping[Path, int], choice: IOChoice, reporter: Reporter) -> None:
        refusing = (
            None
            if choice == "buffered"
            else next((path for path in files if not _reads_directly(path)), None)
        )
        if refusing:
            reporter.warn(
                f"The file system of {refusing} refuses O_DIRECT. Using buffered reads, which are slower and fill "
                "the page cache."
            )
        self.path = "buffered" if refusing or choice == "buffered" else "direct"
        flags = os.O_RDONLY | (os.O_DIRECT if self.path == "direct" else 0)
        self._descriptors = {path: os.open(path, flags) for path in files}
        self._reads: list[Read] = []
        self._starting = threading.Lock()
        self._stamps = {
            path: (size, _stamp(self._descriptors[path])[1]) for path, size in files.items()
        }

    def start(self, path: Path, offset: int, nbytes: int, out: Memory) -> Read:
        """`offset` and `out` are aligned, and `out` has room for `nbytes` rounded up to the alignment."""
        read = Read(path, self._stamps[path], self._descriptors[path])
        piece = min(PIECE_BYTES, round_up(max(nbytes // READ_THREADS, MIB), ALIGNMENT))
        with self._starting:
            self._reads = [*(other for other in self._reads if other.in_flight), read]
            for at in range(0, nbytes, piece):
                size = min(piece, nbytes - at)
                read.add(partial(self._start_piece, path, offset + at, size, out, at), size)
        return read

    def read_all(
        self, ranges: Iterable[tuple[Path, int, int, Memory]], window_bytes: int = 512 * MIB
    ) -> Iterator[int]:
        """Keeps the drive busy with `start`'s arguments, and yields each range's size, in order, once it is read."""
        flying: deque[tuple[Read, int]] = deque()
        for path, offset, nbytes, out in ranges:
            flying.append((self.start(path, offset, nbytes, out), nbytes))
            while len(flying) > 64 or sum(size for _, size in flying) - flying[0][1] > window_bytes:
                flying[0][0].wait()
                yield flying.popleft()[1]
        for read, size in flying:
            read.wait()
            yield size

    def register(self, memory: Memory) -> None:
        """Announces a whole allocation that will be read into many times."""
        return

    def close(self) -> None:
        """Returns only when nothing writes to memory any more."""
        for read in self._reads:
            read.drain()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    @abstractmethod
    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Memory, at: int
    ) -> Callable[[], int]:
        """Returns what waits for the piece and gives the count of bytes read."""


class HostReader(Reader[Array]):
    """Into host memory, by a pool of threads."""

    def __init__(self, files: Mapping[Path, int], choice: IOChoice, reporter: Reporter) -> None:
        super().__init__(files, choice, reporter)
        drives = {os.fstat(descriptor).st_dev for descriptor in self._descriptors.values()}
        self._pool = ThreadPoolExecutor(READ_THREADS * len(drives), "read")

    def close(self) -> None:
        super().close()
        self._pool.shutdown()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Array, at: int
    ) -> Callable[[], int]:
        window = out[at : at + round_up(nbytes, ALIGNMENT)]
        return self._pool.submit(_fill, self._descriptors[path], offset, nbytes, window).result


def _fill(descriptor: int, offset: int, nbytes: int, window: Array) -> int:
    done = 0
    while done < nbytes:
        resume = done - done % ALIGNMENT  # O_DIRECT cannot go on from the middle of a block
        reached = resume + os.preadv(descriptor, [window[resume:].data], offset + resume)
        if reached <= done:
            break
        done = reached
    return done


def _reads_directly(path: Path) -> bool:
    """File systems refuse O_DIRECT at the open, or only at the first read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [host_array(ALIGNMENT).data], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise NtxError(
                f"Reading {path} failed: {error.strerror}. Check the drive and the file."
            ) from error
        return False
    return True


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _reason(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error).strip()
