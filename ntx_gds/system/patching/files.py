"""Reading and replacing whole files, so that a crash leaves either the old one or the new."""

import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.atomic_write import atomic_write
from ntx_gds.errors import NtxError


@dataclass(frozen=True)
class FileState:
    sha256: str
    mode: int
    uid: int
    gid: int


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(path: Path) -> bytes | None:
    """None only if there is no such file."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise NtxError(f"{path} is not a regular file. Move it away and try again.")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except PermissionError:
        raise NtxError(f"{path} cannot be read. Run this command as root.") from None


def current_digest(path: Path) -> str | None:
    data = read(path)
    return None if data is None else digest(data)


def state_for(path: Path, data: bytes) -> FileState:
    """The state of `path` once it holds `data`: an existing file keeps its mode and owner."""
    if not path.exists():
        return FileState(digest(data), 0o644, os.geteuid(), os.getegid())
    info = path.stat()
    return FileState(digest(data), stat.S_IMODE(info.st_mode), info.st_uid, info.st_gid)


def replace(path: Path, data: bytes, mode: int, owner: tuple[int, int] = (-1, -1)) -> None:
    discard_draft(path)
    with atomic_write(path, mode=0o600, fsync=True, partial=_draft(path)) as file:
        file.write(data)
        file.flush()
        os.fchown(file.fileno(), *owner)
        os.fchmod(file.fileno(), mode)
    _sync(path.parent)


def remove(path: Path) -> None:
    path.unlink()
    _sync(path.parent)


def make_folder(path: Path, mode: int = 0o755) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(mode)
        _sync(path.parent)


def discard_draft(path: Path) -> None:
    """Removes what an interrupted `replace` left behind."""
    if os.path.lexists(_draft(path)):
        _draft(path).unlink()


def _draft(path: Path) -> Path:
    # No tool takes this name for a module or a .conf file.
    return path.with_name(f".ntx-gds-{digest(os.fsencode(path.name))[:16]}.new")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
