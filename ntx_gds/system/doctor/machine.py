"""Reading a machine without raising and without waiting for ever: whatever cannot be had is None."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ntx_gds.sizes import MIB

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def path(self, name: str | Path) -> Path:
        return self.root / str(name).lstrip("/")

    def exists(self, name: str | Path) -> bool:
        return os.path.exists(self.path(name))

    def data(self, name: str | Path, limit: int = MIB, *, tail: bool = False) -> bytes | None:
        path = self.path(name)
        try:
            if not path.is_file():  # opening a pipe would block
                return None
            with path.open("rb") as file:
                if tail:
                    file.seek(max(0, path.stat().st_size - limit))
                return file.read(limit)
        except OSError:
            return None

    def text(self, name: str | Path, limit: int = MIB) -> str | None:
        data = self.data(name, limit)
        return None if data is None else data.decode(errors="replace").strip()

    def number(self, name: str | Path, base: int = 10) -> int | None:
        try:
            return int(self.text(name) or "", base)
        except ValueError:
            return None

    def names(self, folder: str | Path) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except OSError:
            return []

    def resolve(self, name: str | Path) -> Path | None:
        try:
            return "/" / self.path(name).resolve(strict=True).relative_to(self.root.resolve())
        except (OSError, ValueError, RuntimeError):
            return None

    def program(self, name: str, *folders: str) -> Path | None:
        for folder in (*self.environ.get("PATH", "").split(":"), *folders):
            path = self.path(f"{folder}/{name}")
            if folder.startswith("/") and os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        return None

    def output(self, command: list[str | Path], timeout_s: float, cwd: str = "/", **environ: str) -> str | None:
        """What a program prints, whatever its exit status."""
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=cwd,
                env={**self.environ, **environ},
            )
        except OSError:
            return None
        try:
            return process.communicate(timeout=timeout_s)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            process.kill()
            Background(process.communicate)  # a process stuck in a driver outlives SIGKILL
            return None

    def module_field(self, name: str, *modules: str) -> str | None:
        """A modinfo field of the first of these modules that is installed."""
        modinfo = self.program("modinfo", "/usr/sbin", "/sbin")
        values = ((self.output([modinfo, "-F", name, module], 1) or "").strip() for module in modules if modinfo)
        return next((value for value in values if value), None)


class Background(Generic[T]):
    """Starts a call that may never return, as on a dead network mount."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._values: list[T] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._values.append(call())
        except Exception as error:
            self._error = error

    def result(self, deadline: float) -> T | None:
        """Blocks until `deadline` on the monotonic clock at the latest."""
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._error:
            raise self._error
        return self._values[0] if self._values else None


def find(pattern: str, text: str | None) -> str | None:
    """The first group of the first match; ^ and $ match at each line."""
    match = re.search(pattern, text or "", re.MULTILINE | re.ASCII)
    return match.group(1) if match else None
