"""The disk cache keeps KV pages across restarts, in the folder of --prompt-cache.

One thread reads its file (see page_file.py) and another writes it, so the engine waits for neither
the disk nor a lock. disk_saver.py and disk_loader.py are the engine's side. Whatever happens to the
file, it costs only a prefill.
"""

import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ntx_gds.errors import NtxError
from ntx_gds.kvcache.page_file import FileLocked, FileUnusable, PageFile, classified_errors
from ntx_gds.report import Reporter
from ntx_gds.sizes import KIB, MIB

FILE_NAME = "prompts.v1.sqlite"  # Every format has this name. The file itself says which it is.
WRITE_BUFFER_BYTES = 256 * MIB

_FILE_NAMES = [FILE_NAME + suffix for suffix in ("", "-wal", "-shm", "-journal")]
_SMALL_WRITE_BYTES = 4 * KIB
_READ_LOCK_TIMEOUT_S = 2.0
_LOCK_RETRY_S = 0.05
_LOCK_TIMEOUT_AT_EXIT_S = 5.0
_STALLED_READ_S = 30.0

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class DiskCacheConfig:
    """Says where the disk cache is, and how large it may grow."""

    folder: Path
    max_bytes: int


class DiskCache:
    """Runs reads and writes of a file that programs and models may share, each in their order.

    A read or a write that fails gives None. Each kind of failure is reported once, from the thread
    that met it.
    """

    def __init__(self, config: DiskCacheConfig, reporter: Reporter) -> None:
        try:
            self._path = config.folder.absolute() / FILE_NAME
            _make_private_file(self._path)
        except OSError as error:
            raise NtxError(
                f"Cannot use {config.folder} for --prompt-cache: {error.strerror}. "
                "Name a writable folder of your own."
            ) from None
        self.max_bytes = config.max_bytes
        self.is_off = False
        self._reporter = reporter
        self._reader = ThreadPoolExecutor(1, "prompt-cache-read")
        self._writer = ThreadPoolExecutor(1, "prompt-cache-write")
        self._this_thread = threading.local()  # Each of the two threads has its own connection.
        self._read_started_at: float | None = None
        self._reads_locked_since: float | None = None
        self._is_exiting = False
        # The lock guards the fields below it, and is never held during I/O.
        self._lock = threading.Lock()
        self._queued_writes = 0
        self._queued_bytes = 0
        self._reported: set[str] = set()
        self.try_write(lambda file: file.shrink_to(self.max_bytes))

    @property
    def free_buffer_bytes(self) -> int:
        """Returns how much more may be queued. A caller may exceed that by one write."""
        return WRITE_BUFFER_BYTES - self._queued_bytes

    @property
    def is_stalled(self) -> bool:
        """Tells whether a read has taken so long that no request should wait for the disk."""
        started_at = self._read_started_at
        return started_at is not None and time.monotonic() - started_at > _STALLED_READ_S

    def read(self, action: Callable[[PageFile], _Result]) -> Future[_Result | None]:
        """Queues an action that only reads. It does not block."""
        return self._reader.submit(self._run_read, action)

    def write(self, action: Callable[[PageFile], _Result], nbytes: int) -> Future[_Result | None]:
        """Queues an action that holds `nbytes` of memory. It does not block.

        The action is repeated for as long as another program has locked the file.
        """
        with self._lock:
            self._queued_writes += 1
            self._queued_bytes += nbytes
        return self._writer.submit(self._run_write, action, nbytes)

    def try_write(self, action: Callable[[PageFile], object]) -> None:
        """Queues a small action that can be done without, unless the write buffer is full."""
        if self.free_buffer_bytes > 0:
            self.write(action, _SMALL_WRITE_BYTES)

    def drain_for_exit(self) -> None:
        """Blocks until the queued writes have ended. From now on, a lasting lock drops them."""
        self._is_exiting = True
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        """Blocks until the queued writes are in the file."""
        self._is_exiting = True
        for executor in (self._reader, self._writer):  # A read may queue a write.
            executor.submit(self._disconnect)
            executor.shutdown()

    # The rest runs on the two threads.

    def _run_read(self, action: Callable[[PageFile], _Result]) -> _Result | None:
        def read_if_not_empty(file: PageFile) -> _Result | None:
            return action(file) if file.has_tables() else None

        self._read_started_at = time.monotonic()
        try:
            return self._read_when_unlocked(read_if_not_empty)
        finally:
            self._read_started_at = None

    def _read_when_unlocked(self, action: Callable[[PageFile], _Result]) -> _Result | None:
        """Gives up on a lasting lock. Later reads then try once, until one has succeeded."""
        while True:
            with suppress(FileLocked):
                result = self._attempt(action, "read")
                self._reads_locked_since = None
                return result
            if self._reads_locked_since is None:
                self._reads_locked_since = time.monotonic()
            if time.monotonic() - self._reads_locked_since >= _READ_LOCK_TIMEOUT_S:
                self._report_once("lock", "is locked by another program, so prompts are computed.")
                return None
            time.sleep(_LOCK_RETRY_S)

    def _run_write(self, action: Callable[[PageFile], _Result], nbytes: int) -> _Result | None:
        def write(file: PageFile) -> _Result:
            file.prepare_to_write()
            result = action(file)
            if self._queued_writes == 1:  # No other write is waiting, so tidy up.
                file.empty_log()
            return result

        try:
            return self._write_when_unlocked(write)
        finally:
            with self._lock:
                self._queued_writes -= 1
                self._queued_bytes -= nbytes

    def _write_when_unlocked(self, action: Callable[[PageFile], _Result]) -> _Result | None:
        started_at = time.monotonic()
        while True:
            with suppress(FileLocked):
                return self._attempt(action, "written")
            if self._is_exiting and time.monotonic() - started_at > _LOCK_TIMEOUT_AT_EXIT_S:
                self.is_off = True
                self._report_once("exit", "is locked by another program, so some pages are lost.")
                return None
            time.sleep(_LOCK_RETRY_S)  # SQLite reports some locks without waiting for them.

    def _attempt(self, action: Callable[[PageFile], _Result], verb: str) -> _Result | None:
        """Runs the action on this thread's connection. Of all failures, only FileLocked escapes."""
        if self.is_off:
            return None
        try:
            with classified_errors():
                if not hasattr(self._this_thread, "file"):
                    self._this_thread.file = PageFile(self._path, _LOCK_RETRY_S)
                return action(self._this_thread.file)
        except FileUnusable as error:
            self.is_off = True
            self._report_once(
                "damage", f"is unusable ({error}), so it is off. Delete it, and restart."
            )
        except (sqlite3.Error, OSError, MemoryError) as error:
            self._report_once(
                "disk", f"could not be {verb} ({error}), so some pages are lost. Check the disk."
            )
        return None

    def _disconnect(self) -> None:
        if hasattr(self._this_thread, "file"):
            self._this_thread.file.close()

    def _report_once(self, kind: str, problem: str) -> None:
        with self._lock:
            is_new = kind not in self._reported
            self._reported.add(kind)
        if is_new:
            self._reporter.warn(f"The prompt cache {self._path} {problem}")


def _make_private_file(path: Path) -> None:
    """Creates the file if need be. It holds prompts, so only its owner may read it.

    SQLite gives the files that it makes beside it the same permissions.
    """
    folder = path.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing a descriptor of an existing file would drop this process's locks on it.
    with suppress(FileExistsError):
        path.resolve().touch(0o600, exist_ok=False)
    os.utime(path)  # This fails on a file that is another user's and read-only.
    for name in _FILE_NAMES:
        with suppress(FileNotFoundError):
            _keep_to_owner(folder / name)

    # A folder that has any other use keeps its permissions.
    status = folder.stat()
    is_own_folder = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    if is_own_folder and all(entry.name in _FILE_NAMES for entry in folder.iterdir()):
        _keep_to_owner(folder)


def _keep_to_owner(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    others = stat.S_IRWXG | stat.S_IRWXO
    if mode & others:
        path.chmod(mode & ~others)
