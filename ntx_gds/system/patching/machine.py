"""The system being changed: this one, or a tree that stands in for `/`."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from posixpath import dirname, join

from ntx_gds.errors import NtxError

_SEARCH_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_MAX_LINKS = 40
_QUERY_TIMEOUT_S = 30


class Machine:
    """Paths given as `str` are absolute inside the root. Programs run chrooted to it."""

    def __init__(self, root: Path = Path("/")) -> None:
        if not root.is_dir():
            raise NtxError(f"--root {root} is not a folder. Name the folder that holds the system's etc and usr.")
        self.root = root.absolute()
        # Programs inherit the lock, so one that outlives a killed run still keeps the next run out.
        self.inherited_fds: tuple[int, ...] = ()

    def resolve(self, path: str) -> str:
        """Follows links as a chrooted process would, so that none leads out of the root."""
        done, todo, links = "/", path.split("/"), 0
        while todo:
            part = todo.pop(0)
            if part in ("", ".", ".."):
                done = dirname(done) if part == ".." else done
            elif not os.path.islink(link := self.root / done[1:] / part):
                done = join(done, part)
            elif (links := links + 1) > _MAX_LINKS:
                raise NtxError(f"{path} is a loop of symbolic links. Repair or remove it.")
            else:
                target = os.readlink(link)
                done, todo = "/" if target.startswith("/") else done, target.split("/") + todo
        return done

    def path(self, path: str) -> Path:
        return self.root / self.resolve(path)[1:]

    def exists(self, path: str) -> bool:
        return os.path.exists(self.path(path))

    def peek(self, path: str) -> bytes | None:
        """None if missing or unreadable. Not for files that will be changed."""
        try:
            return self.path(path).read_bytes()
        except OSError:
            return None

    def text(self, path: str) -> str:
        return decode(self.peek(path) or b"")

    def names(self, folder: str, pattern: str = "*") -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.path(folder)) if fnmatchcase(name, pattern))
        except OSError:
            return []

    @property
    def kernel(self) -> str:
        return self.text("/proc/sys/kernel/osrelease").strip()

    @property
    def boot_id(self) -> str:
        return self.text("/proc/sys/kernel/random/boot_id").strip()

    def has_program(self, name: str) -> bool:
        return any(self.exists(f"{folder}/{name}") for folder in _SEARCH_PATH)

    def query(self, *command: str) -> str | None:
        """What a program that changes nothing prints, or None if it fails."""
        if not self.has_program(command[0]):
            return None
        try:
            done = subprocess.run(
                self._chrooted(command),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=_environment(),
                timeout=_QUERY_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return decode(done.stdout) if done.returncode == 0 else None

    def run(self, command: Sequence[str], log: str) -> bool:
        """Blocks, appending the output to `log`. True on success. Ctrl-C ends the program and its children."""
        with self.path(log).open("ab", buffering=0) as output:
            output.write(encode(f"$ {' '.join(command)}\n"))
            child = subprocess.Popen(
                self._chrooted(command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=_environment(),
                pass_fds=self.inherited_fds,
                start_new_session=True,  # dkms runs make in the background, where it ignores Ctrl-C
            )
        try:
            return child.wait() == 0
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
            child.wait()
            raise

    def _chrooted(self, command: Sequence[str]) -> list[str]:
        return [*command] if self.root == Path("/") else ["chroot", str(self.root), *command]


def _environment() -> dict[str, str]:
    """The caller's compiler, flags and virtual environment must not reach a kernel build."""
    return {"PATH": ":".join(_SEARCH_PATH), "LC_ALL": "C", "HOME": "/root"}


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
