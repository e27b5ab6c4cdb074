"""One job at a time appends to the output file, whose rows decide what is left to do."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.jobs.record import JobRecord, read_record, record_path, write_record
from ntx_gds.jobs.rows import Failure, Result, RowStatus, decode_row, encode_row, starts_like_row
from ntx_gds.report import Reporter
from ntx_gds.sizes import format_size


class OutputFile:
    """Appends rows durably, and knows which lines of the input have one. `open_output` makes it."""

    def __init__(self, path: Path, descriptor: int, record: JobRecord, last_line: int) -> None:
        self.path = path
        self.record = record
        self.num_rows = 0
        self.num_failed = 0
        self._has_row = bytearray(last_line + 1)  # A line's number is its index.
        self._descriptor = descriptor
        self._valid_bytes = 0
        self._sync_thread = ThreadPoolExecutor(max_workers=1)
        self._pending_sync: Future[None] | None = None

    def has_row(self, line: int) -> bool:
        return bool(self._has_row[line])

    def append(self, results: Sequence[Result]) -> None:
        """Writes the rows at once, and starts an fsync that overlaps the next pass.

        It first waits for the previous fsync, so a power cut can damage only the last write.
        """
        if not results:
            return
        data = b"".join(encode_row(self.record.id, result) for result in results)
        with _explain_write_errors(self.path):
            self._wait_for_sync()
            self._check_untouched()
            self._write(data)
        self._pending_sync = self._sync_thread.submit(os.fsync, self._descriptor)
        for result in results:
            self._count_row(result.line, failed=isinstance(result, Failure))

    def recover(self, reporter: Reporter) -> None:
        """Counts the existing rows, and cuts off what an interrupted write left."""
        file_bytes = os.fstat(self._descriptor).st_size
        self._scan_rows(file_bytes)
        if self._valid_bytes >= file_bytes:
            return
        with _explain_write_errors(self.path):
            os.ftruncate(self._descriptor, self._valid_bytes)
            os.fsync(self._descriptor)
        dropped = format_size(file_bytes - self._valid_bytes)
        reporter.note(f"Dropped {dropped} that was half written at the end of {self.path}.")

    def close(self) -> None:
        """Waits for the last fsync. The descriptor stays open."""
        with self._sync_thread, _explain_write_errors(self.path):
            self._wait_for_sync()

    def _scan_rows(self, file_bytes: int) -> None:
        """Counts rows up to the first torn write. Refuses a file that holds anything else."""
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, data in enumerate(file, 1):
                row = decode_row(self.record.id, data)
                has_newline = data.endswith(b"\n")
                is_last = self._valid_bytes + len(data) == file_bytes
                if has_newline and row and self._is_awaited(row.line):
                    self._count_row(row.line, failed=row.failed)
                elif has_newline and data.isspace():
                    pass
                elif self._is_torn(data, row, is_last=is_last):
                    return
                else:
                    raise NtxError(
                        f"Line {number} of {self.path} is not one that this job wrote, "
                        "or it repeats one. Remove that line, or give -o a new file."
                    )
                self._valid_bytes += len(data)

    def _is_awaited(self, line: int) -> bool:
        return line < len(self._has_row) and not self._has_row[line]

    def _is_torn(self, data: bytes, row: RowStatus | None, *, is_last: bool) -> bool:
        """Tells whether a line that is no good row is the remains of an interrupted write.

        A power cut can leave zeros anywhere in the last write, even with whole rows after them.
        """
        starts_like_ours = starts_like_row(self.record.id, data)
        is_incomplete = b"\0" in data or not data.endswith(b"\n")
        if is_incomplete and (starts_like_ours or self.num_rows > 0):
            return True
        return is_last and starts_like_ours and row is None

    def _count_row(self, line: int, *, failed: bool) -> None:
        self._has_row[line] = True
        self.num_rows += 1
        if failed:
            self.num_failed += 1

    def _write(self, data: bytes) -> None:
        """Writes all of the data. If that fails, it tries to take back the part that it wrote."""
        unwritten = memoryview(data)
        try:
            while unwritten:
                num_written = os.write(self._descriptor, unwritten)
                unwritten = unwritten[num_written:]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._valid_bytes)
            raise
        self._valid_bytes += len(data)

    def _wait_for_sync(self) -> None:
        sync = self._pending_sync
        self._pending_sync = None
        if sync:
            sync.result()

    def _check_untouched(self) -> None:
        """Refuses a file that was deleted or replaced, where new rows would be lost unnoticed."""
        status = os.fstat(self._descriptor)
        is_same_file = self.path.exists() and os.path.samestat(status, self.path.stat())
        if not is_same_file or status.st_size != self._valid_bytes:
            raise NtxError(
                f"{self.path} was changed, moved or deleted while the job ran. "
                "Run the same command again."
            )


@contextmanager
def open_output(
    path: Path, new_record: JobRecord, last_line: int, reporter: Reporter
) -> Iterator[OutputFile]:
    """Locks the output. Starts a new job if it is missing or empty, and else resumes its job.

    `new_record` describes this run. If it does not match the file's job, nothing is changed.
    """
    with _open_locked(path) as descriptor:
        if os.fstat(descriptor).st_size > 0:
            record = _read_matching_record(path, new_record)
            output = OutputFile(path, descriptor, record, last_line)
            output.recover(reporter)
        else:
            record_file = record_path(path)
            with _explain_write_errors(record_file):
                write_record(record_file, new_record)
            output = OutputFile(path, descriptor, new_record, last_line)
        try:
            yield output
        finally:
            output.close()


def check_not_input(output_path: Path, input_path: Path) -> None:
    """Refuses an output that would overwrite the input, with its rows or with its record."""
    for path in (output_path, record_path(output_path)):
        if os.path.exists(path) and path.samefile(input_path):
            raise NtxError(
                f"{path} is the input, and the job would write to it. Give -o another file."
            )


def _read_matching_record(path: Path, new_record: JobRecord) -> JobRecord:
    record_file = record_path(path)
    if not record_file.is_file():
        raise NtxError(
            f"{path} is not empty, and has no job record ({record_file.name}) beside it. "
            "Give -o a new file, or put the record back to resume."
        )
    record = read_record(record_file)
    difference = record.describe_difference(new_record)
    if difference:
        raise NtxError(
            f"{path} was started with {difference}. "
            "Resume it as it was started, or give -o a new file."
        )
    return record


@contextmanager
def _open_locked(path: Path) -> Iterator[int]:
    """Yields a descriptor that appends to the file, and holds its exclusive lock."""
    if os.path.exists(path) and not path.is_file():
        raise NtxError(
            f"{path} is not a regular file, so a job could not resume from it. "
            "Give -o a file's name."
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
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NtxError(
            f"cannot write {path}: {error.strerror}. "
            "Make room or fix the disk, and run the same command to resume."
        ) from None
