"""The output file: one job at a time appends to it, and what it holds decides what is left to do."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.jobs.record import Record, read_record, record_path, write_record
from ntx_gds.jobs.rows import Failure, Result, decode_row, encode_row, starts_like_row
from ntx_gds.report import Reporter
from ntx_gds.sizes import format_size


class Output:
    def __init__(self, path: Path, descriptor: int, record: Record, last_line: int) -> None:
        self.path, self.record = path, record
        self.rows = self.failed = 0
        self.done = bytearray(last_line + 1)  # by line of the input
        self._descriptor, self._size = descriptor, 0
        self._syncer = ThreadPoolExecutor(1)
        self._sync: Future[None] | None = None

    def append(self, results: Sequence[Result]) -> None:
        """Writes at once. The sync overlaps the next pass, and ends before anything more is written."""
        if not results:
            return
        data = b"".join(encode_row(self.record.id, result) for result in results)
        with _writing(self.path):
            self._await_sync()
            self._check_untouched()
            self._write(data)
        self._sync = self._syncer.submit(os.fsync, self._descriptor)
        for result in results:
            self._count(result.line, isinstance(result, Failure))

    def recover(self, reporter: Reporter) -> None:
        """Counts the rows, and cuts off what an interrupted write left."""
        size = os.fstat(self._descriptor).st_size
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, data in enumerate(file, 1):
                if not self._take(number, data, self._size + len(data) == size):
                    break
                self._size += len(data)
        if self._size < size:
            with _writing(self.path):
                os.ftruncate(self._descriptor, self._size)
                os.fsync(self._descriptor)
            reporter.note(
                f"Dropped {format_size(size - self._size)} that was half written at the end of {self.path}."
            )

    def close(self) -> None:
        with self._syncer, _writing(self.path):
            self._await_sync()

    def _take(self, number: int, data: bytes, is_last: bool) -> bool:
        """False where the damage starts. A power cut can leave zeros anywhere in the last write, with rows after."""
        row, whole = decode_row(self.record.id, data), data.endswith(b"\n")
        if whole and row and row[0] < len(self.done) and not self.done[row[0]]:
            self._count(*row)
            return True
        if whole and data.isspace():
            return True
        ours = starts_like_row(self.record.id, data)
        if (b"\0" in data or not whole) and (ours or self.rows) or (is_last and ours and not row):
            return False
        raise NtxError(
            f"Line {number} of {self.path} is not one that this job wrote, or it repeats one. "
            "Remove that line, or give -o a new file."
        )

    def _count(self, line: int, failed: bool) -> None:
        self.done[line] = True
        self.rows += 1
        self.failed += failed

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(data)

    def _await_sync(self) -> None:
        sync, self._sync = self._sync, None
        if sync:
            sync.result()

    def _check_untouched(self) -> None:
        """Rows appended to a file that was deleted or replaced would be lost unnoticed."""
        ours = os.fstat(self._descriptor)
        if not (
            self.path.exists()
            and os.path.samestat(ours, self.path.stat())
            and ours.st_size == self._size
        ):
            raise NtxError(
                f"{self.path} was changed, moved or deleted while the job ran. Run the same command again."
            )


@contextmanager
def open_output(path: Path, fresh: Record, last_line: int, reporter: Reporter) -> Iterator[Output]:
    """Starts `fresh` if the file is missing or empty, and else resumes its job. A refusal changes nothing."""
    with _locked(path) as descriptor:
        if os.fstat(descriptor).st_size:
            output = Output(path, descriptor, _resumed(path, fresh), last_line)
            output.recover(reporter)
        else:
            with _writing(record_path(path)):
                write_record(record_path(path), fresh)
            output = Output(path, descriptor, fresh, last_line)
        try:
            yield output
        finally:
            output.close()


def check_apart(path: Path, source: Path) -> None:
    for each in (path, record_path(path)):
        if os.path.exists(each) and each.samefile(source):
            raise NtxError(
                f"{each} is the input, and the job would write to it. Give -o another file."
            )


def _resumed(path: Path, now: Record) -> Record:
    if not record_path(path).is_file():
        raise NtxError(
            f"{path} is not empty, and has no job record ({record_path(path).name}) beside it. "
            "Give -o a new file, or put the record back to resume."
        )
    record = read_record(record_path(path))
    if difference := record.difference(now):
        raise NtxError(
            f"{path} was started with {difference}. Resume it as it was started, or give -o a new file."
        )
    return record


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    if os.path.exists(path) and not path.is_file():
        raise NtxError(
            f"{path} is not a regular file, so a job could not resume from it. Give -o a file's name."
        )
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise NtxError(
            f"cannot write {path}: {error.strerror}. Check the path given to -o."
        ) from None
    try:
        _lock(path, descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(path: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise NtxError(
            f"Another job is writing to {path}. Wait for it to end, or give -o another file."
        ) from None
    except OSError as error:
        raise NtxError(
            f"cannot lock {path}: {error.strerror}. Give -o a file on a local disk."
        ) from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NtxError(
            f"cannot write {path}: {error.strerror}. Make room or fix the disk, and run the same command to resume."
        ) from None
