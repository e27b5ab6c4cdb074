"""Reads and replaces whole files, so that a crash leaves either the old file or the new one."""

import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.atomic_write import atomic_write, sync_folder
from ntx_gds.errors import NtxError

_KEEP_OWNER = (-1, -1)  # chown leaves an id of -1 as it is.


@dataclass(frozen=True)
class FileState:
    """Identifies a file's content, permissions and owner. The journal stores these fields."""

    sha256: str
    mode: int
    uid: int
    gid: int


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(path: Path) -> bytes | None:
    """Returns the file's content. Only a missing file gives None; any other problem raises."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise NtxError(f"{path} is not a regular file. Move it away and try again.")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except PermissionError:
        raise NtxError(f"{path} cannot be read. Run this command as root.") from None


def current_digest(path: Path) -> str | None:
    """Returns the file's SHA-256, or None if there is no such file."""
    data = read(path)
    return None if data is None else digest(data)


def state_for(path: Path, data: bytes) -> FileState:
    """Returns the state of `path` once it holds `data`. An existing file keeps mode and owner."""
    if not path.exists():
        return FileState(digest(data), mode=0o644, uid=os.geteuid(), gid=os.getegid())
    info = path.stat()
    mode = stat.S_IMODE(info.st_mode)
    return FileState(digest(data), mode=mode, uid=info.st_uid, gid=info.st_gid)


def replace(path: Path, data: bytes, mode: int, owner: tuple[int, int] = _KEEP_OWNER) -> None:
    """Replaces the file atomically, and blocks until it is on disk. `owner` is (uid, gid)."""
    uid, gid = owner
    discard_partial(path)
    with atomic_write(path, mode=0o600, fsync=True, partial=_partial_path(path)) as file:
        file.write(data)
        # The mode comes last, because a write or a change of owner can clear the set-ID bits.
        file.flush()
        os.fchown(file.fileno(), uid, gid)
        os.fchmod(file.fileno(), mode)
    sync_folder(path.parent)


def remove(path: Path) -> None:
    """Removes the file, and blocks until that is on disk."""
    path.unlink()
    sync_folder(path.parent)


def make_folder(path: Path, mode: int = 0o755) -> None:
    """Makes the folder and any missing parents, and blocks until they are on disk."""
    if path.is_dir():
        return
    make_folder(path.parent)
    path.mkdir(exist_ok=True)
    path.chmod(mode)
    sync_folder(path.parent)


def discard_partial(path: Path) -> None:
    """Removes the temporary file that a killed `replace` of `path` left behind."""
    partial = _partial_path(path)
    if os.path.lexists(partial):
        partial.unlink()


def _partial_path(path: Path) -> Path:
    # The name is fixed, so that a later run finds it. No tool takes it for a module or a .conf.
    name_digest = digest(os.fsencode(path.name))
    return path.with_name(f".ntx-gds-{name_digest[:16]}.new")
