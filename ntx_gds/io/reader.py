"""Reads ranges of model files, many pieces at a time, and with O_DIRECT where that works."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Generic, Literal, TypeVar

from ntx_gds.arrays import Array
from ntx_gds.io.host_memory import host_array
from ntx_gds.modelfile.open_file import OpenFile, OpenFiles, open_error, read_error
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB, round_up

IOPath = Literal["gds", "direct", "buffered"]
IOChoice = Literal["auto", "gds", "direct", "buffered"]
Memory = TypeVar("Memory")
# A call blocks until a piece of a read has ended, and returns the number of bytes read.
PendingPiece = Callable[[], int]
_HostRange = tuple[Path, int, int, Array]  # the arguments of `HostReader.start`

ALIGNMENT = 4096  # O_DIRECT and cuFile need offsets, lengths and addresses aligned to this.
READ_THREADS = 8  # for each drive
PIECE_BYTES = 16 * MIB  # A read is split into pieces of at most this size.
_MIN_PIECE_BYTES = 4 * MIB  # A drive reads an expert's matrix more quickly whole.
_MAX_READS_IN_FLIGHT = 64
_WINDOW_BYTES = 512 * MIB
_BATCH_BYTES = 2 * _MIN_PIECE_BYTES  # Ranges of more than half of this are never batched.
_DIRECT_REFUSALS = (errno.EINVAL, errno.EOPNOTSUPP)


class Read:
    """A read that is in flight, in pieces. Its memory must stay alive until `wait` has ended."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._stamp_at_start = file.last_stamp
        self._requests: list[tuple[Callable[[], PendingPiece], int]] = []
        self._pieces: list[tuple[PendingPiece, int]] = []
        self.problem: str | None = None

    def add(self, start: Callable[[], PendingPiece], nbytes: int) -> None:
        """Starts a piece. A failure is kept in `problem`, since other pieces may be in flight."""
        self._requests.append((start, nbytes))
        try:
            self._pieces.append((start(), nbytes))
        except (OSError, RuntimeError) as error:
            self.problem = _reason(error)

    @property
    def in_flight(self) -> bool:
        return bool(self._requests)

    def drain(self) -> None:
        """Blocks until every piece has ended, whether or not it failed."""
        while self._pieces:
            wait_for_piece, expected_bytes = self._pieces.pop()
            try:
                problem = short_read_problem(wait_for_piece(), expected_bytes)
                self.problem = problem or self.problem
            except (OSError, RuntimeError) as error:
                self.problem = _reason(error)

    def wait(self) -> None:
        """Blocks until every piece has ended. Raises NtxError if any failed or the file changed."""
        self.drain()
        stamp = self._file.check_unchanged()
        if stamp != self._stamp_at_start:
            # The file is whole now, but the read may have met a copy that was still being written.
            self._repeat()
            self._file.check_unchanged()
        if self.problem:
            raise read_error(self._file.path, self.problem)
        self._requests.clear()  # Once the caller has the memory, nothing may write to it.

    def _repeat(self) -> None:
        requests = self._requests
        self._requests = []
        self.problem = None
        for start, nbytes in requests:
            self.add(start, nbytes)
        self.drain()


class Reader(ABC, Generic[Memory]):
    """Reads from open files into host or device memory. A path only selects one of those files.

    Reads ignore stream order. Before starting one, wait on the host for all that uses its memory.
    """

    path: IOPath  # the read path that is really taken

    def __init__(self, files: OpenFiles, choice: IOChoice, reporter: Reporter) -> None:
        self._files = files
        is_direct = choice != "buffered" and _all_read_directly(files.values(), reporter)
        self.path = "direct" if is_direct else "buffered"
        self._reads: list[Read] = []  # It includes all that are in flight.
        self._reads_after_pruning = 0
        self._start_lock = threading.Lock()

    def start(self, path: Path, offset: int, nbytes: int, out: Memory) -> Read:
        """Starts a read, and does not block.

        `offset` and `out` must be aligned, and `out` must hold `nbytes` rounded up to ALIGNMENT.
        """
        read = Read(self._files[path])
        thread_share = max(nbytes // READ_THREADS, _MIN_PIECE_BYTES)
        piece_bytes = min(PIECE_BYTES, round_up(thread_share, ALIGNMENT))
        with self._start_lock:
            self._track(read)
            for done in range(0, nbytes, piece_bytes):
                size = min(piece_bytes, nbytes - done)
                read.add(partial(self._start_piece, path, offset + done, size, out, done), size)
        return read

    def read_all(
        self, ranges: Iterable[tuple[Path, int, int, Memory]], window_bytes: int = _WINDOW_BYTES
    ) -> Iterator[int]:
        """Reads ranges, each given as the arguments of `start`, and keeps the drive busy.

        Yields each range's size, in order, once it is read. About `window_bytes` are in flight
        behind the oldest read.
        """
        started = (
            (self.start(path, offset, size, out), size) for path, offset, size, out in ranges
        )
        return _await_in_order(started, window_bytes)

    def read_in_bulk(self, ranges: Iterable[tuple[Path, int, int, Memory]]) -> Iterator[int]:
        """Is `read_all` for very many ranges. It may yield one size for several of them."""
        return self.read_all(ranges)

    def register(self, memory: Memory) -> None:
        """Announces a whole allocation that will be read into many times."""
        return

    def close(self) -> None:
        """Returns only when no read writes to memory any more. The given files stay open."""
        while self._reads:
            self._reads.pop().drain()

    def _track(self, read: Read) -> None:
        """Keeps a read for `close`. The caller holds `_start_lock`."""
        if len(self._reads) > 2 * self._reads_after_pruning:
            self._reads = [other for other in self._reads if other.in_flight]
            self._reads_after_pruning = len(self._reads)
        self._reads.append(read)

    @abstractmethod
    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Memory, out_offset: int
    ) -> PendingPiece:
        """Starts reading `nbytes` from `offset` in the file to `out_offset` in `out`."""


class HostReader(Reader[Array]):
    """Reads into host memory, with a pool of threads."""

    def __init__(self, files: OpenFiles, choice: IOChoice, reporter: Reporter) -> None:
        super().__init__(files, choice, reporter)
        with ExitStack() as cleanup:
            self._descriptors = open_descriptors(files, self.path, cleanup)
            drives = {file.status.st_dev for file in files.values()}
            self._pool = ThreadPoolExecutor(READ_THREADS * len(drives), "read")
            cleanup.callback(self._pool.shutdown)
            self._cleanup = cleanup.pop_all()

    def read_in_bulk(self, ranges: Iterable[_HostRange]) -> Iterator[int]:
        """Gives a thread several small ranges at once, as each hand-over costs Python's time."""
        return _await_in_order(map(self._start_batch, _batches(ranges)), _WINDOW_BYTES)

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Array, out_offset: int
    ) -> PendingPiece:
        buffer = out[out_offset : out_offset + round_up(nbytes, ALIGNMENT)]
        future = self._pool.submit(_pread_all, self._descriptors[path], offset, nbytes, buffer)
        return future.result

    def _start_batch(self, batch: list[_HostRange]) -> tuple[Read, int]:
        """Starts one read of all these ranges of a file. Returns it with its size."""
        batch_bytes = sum(nbytes for _, _, nbytes, _ in batch)
        if len(batch) == 1:  # It may be large enough for several threads.
            return self.start(*batch[0]), batch_bytes
        path = batch[0][0]
        descriptor = self._descriptors[path]

        def read_in_turn() -> int:
            bytes_read = 0
            for _, offset, nbytes, out in batch:
                buffer = out[: round_up(nbytes, ALIGNMENT)]
                bytes_read += min(_pread_all(descriptor, offset, nbytes, buffer), nbytes)
            return bytes_read

        read = Read(self._files[path])
        with self._start_lock:
            self._track(read)
            read.add(lambda: self._pool.submit(read_in_turn).result, batch_bytes)
        return read, batch_bytes


def _batches(ranges: Iterable[_HostRange]) -> Iterator[list[_HostRange]]:
    """Groups consecutive ranges of one file, up to `_BATCH_BYTES`. A larger range stays alone."""
    batch: list[_HostRange] = []
    batch_bytes = 0
    for path, offset, nbytes, out in ranges:
        if batch and (path != batch[0][0] or batch_bytes + nbytes > _BATCH_BYTES):
            yield batch
            batch = []
            batch_bytes = 0
        batch.append((path, offset, nbytes, out))
        batch_bytes += nbytes
    if batch:
        yield batch


def _await_in_order(started: Iterator[tuple[Read, int]], window_bytes: int) -> Iterator[int]:
    """Yields the size of each read once it has ended. Taking one from `started` starts it."""
    in_flight: deque[tuple[Read, int]] = deque()
    bytes_in_flight = 0
    for read, nbytes in started:
        in_flight.append((read, nbytes))
        bytes_in_flight += nbytes
        while True:
            oldest, oldest_bytes = in_flight[0]
            bytes_behind = bytes_in_flight - oldest_bytes
            if len(in_flight) <= _MAX_READS_IN_FLIGHT and bytes_behind <= window_bytes:
                break
            oldest.wait()
            in_flight.popleft()
            bytes_in_flight -= oldest_bytes
            yield oldest_bytes
    for read, nbytes in in_flight:
        read.wait()
        yield nbytes


def open_descriptors(files: OpenFiles, io_path: IOPath, cleanup: ExitStack) -> dict[Path, int]:
    """Opens each file again, with the flags of a read path. `cleanup` closes the descriptors."""
    flags = os.O_RDONLY if io_path == "buffered" else os.O_RDONLY | os.O_DIRECT
    descriptors = {}
    for path, file in files.items():
        try:
            descriptors[path] = os.open(file.descriptor_path, flags)
        except OSError as error:
            raise open_error(file.path, error) from error
        cleanup.callback(os.close, descriptors[path])
    return descriptors


def short_read_problem(bytes_read: int, expected_bytes: int) -> str | None:
    """Describes a read that ended early. Returns None if it did not."""
    if bytes_read < expected_bytes:
        return f"got {bytes_read} bytes of {expected_bytes}"
    return None


def _pread_all(descriptor: int, offset: int, nbytes: int, buffer: Array) -> int:
    """Reads until `buffer` has `nbytes` or the file ends. Returns the number of bytes read."""
    done = 0
    while done < nbytes:
        resume = done - done % ALIGNMENT  # O_DIRECT cannot go on from the middle of a block.
        reached = resume + os.preadv(descriptor, [buffer[resume:].data], offset + resume)
        if reached <= done:
            break
        done = reached
    return done


def _all_read_directly(files: Iterable[OpenFile], reporter: Reporter) -> bool:
    """Tells whether O_DIRECT works on every file, and warns of the first on which it does not."""
    for file in files:
        if not _reads_directly(file):
            reporter.warn(
                f"The file system of {file.path} refuses O_DIRECT. "
                "Using buffered reads, which are slower and fill the page cache."
            )
            return False
    return True


def _reads_directly(file: OpenFile) -> bool:
    """Tries O_DIRECT. A file system may refuse it at the open, or only at the first read."""
    try:
        descriptor = os.open(file.descriptor_path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno in _DIRECT_REFUSALS:
            return False
        raise open_error(file.path, error) from error

    try:
        os.preadv(descriptor, [host_array(ALIGNMENT).data], 0)
    except OSError as error:
        if error.errno in _DIRECT_REFUSALS:
            return False
        raise read_error(file.path, error.strerror) from error
    finally:
        os.close(descriptor)
    return True


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).strip()
