"""What is applied and what is under way, with a copy of every file involved.

This is a stored format, described in docs/patch.md. Later releases must keep reading version 1.
"""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import files
from ntx_gds.system.patching.files import FileState
from ntx_gds.system.patching.machine import Machine

VERSION = 1
FOLDER = "/var/lib/ntx-gds"
JOURNAL = f"{FOLDER}/journal.json"
SAVED = f"{FOLDER}/saved"
LOG = f"{FOLDER}/patch.log"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Change:
    """A state of None means that there is no file. `kernel` is set for a module."""

    path: str
    before: FileState | None
    after: FileState | None
    kernel: str | None = None


@dataclass
class Record:
    """One run of a recipe. `driver` is DKMS's `name/version`, for a source patch."""

    recipe: str
    driver: str | None = None
    changes: list[Change] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    depmod: list[str] = field(default_factory=list)
    initramfs: bool = False


@dataclass
class Journal:
    applied: list[Record] = field(default_factory=list)  # oldest first
    pending: Record | None = None
    changed_in_boot: dict[str, str] = field(default_factory=dict)

    def record_of(self, recipe: str) -> Record | None:
        return next((record for record in self.applied if record.recipe == recipe), None)

    def latest(self, path: str) -> tuple[Record, Change]:
        """The last applied change to a file, which two recipes may share."""
        return [(record, change) for record in self.applied for change in record.changes if change.path == path][-1]


def load(machine: Machine) -> Journal:
    data = files.read(machine.path(JOURNAL))
    if data is None:
        return Journal()
    try:
        return _journal(json.loads(data))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise NtxError(
            f"{JOURNAL} is damaged ({error}). Restore it from a backup, or undo the recipes by hand "
            f"as docs/patch.md describes and remove {FOLDER}."
        ) from None


def store(machine: Machine, journal: Journal) -> None:
    text = json.dumps({"version": VERSION, **asdict(journal)}, indent=1) + "\n"
    files.replace(machine.path(JOURNAL), text.encode(), 0o644)


def save_copy(machine: Machine, data: bytes) -> None:
    files.make_folder(machine.path(SAVED), 0o700)
    path = machine.path(f"{SAVED}/{files.digest(data)}")
    if files.read(path) != data:
        files.replace(path, data, 0o600)


def saved_copy(machine: Machine, path: str, state: FileState) -> bytes:
    data = files.read(machine.path(f"{SAVED}/{state.sha256}"))
    if data is None or files.digest(data) != state.sha256:
        raise NtxError(
            f"The saved copy of {path}, {SAVED}/{state.sha256}, is missing or damaged. "
            f"Restore either file from a backup, then run this command again."
        )
    return data


def drop_unused_copies(machine: Machine, journal: Journal) -> None:
    records = [*journal.applied, *([journal.pending] if journal.pending else [])]
    used = {state.sha256 for r in records for c in r.changes for state in (c.before, c.after) if state}
    for name in set(machine.names(SAVED)) - used:
        (machine.path(SAVED) / name).unlink()


def _journal(raw: Any) -> Journal:
    version = _typed(raw["version"], int)
    if version > VERSION:
        raise NtxError(f"{JOURNAL} has format {version}, which a newer ntx-gds wrote. Upgrade ntx-gds.")
    return Journal(
        applied=[_record(record) for record in _typed(raw["applied"], list)],
        pending=None if raw["pending"] is None else _record(raw["pending"]),
        changed_in_boot={name: _typed(boot, str) for name, boot in _typed(raw["changed_in_boot"], dict).items()},
    )


def _record(raw: Any) -> Record:
    return Record(
        recipe=_typed(raw["recipe"], str),
        driver=None if raw["driver"] is None else _shaped(raw["driver"], "[^/\0]+/[^/\0]+"),
        changes=[_change(change) for change in _typed(raw["changes"], list)],
        folders=[_shaped(folder, "/[^\0]+") for folder in _typed(raw["folders"], list)],
        depmod=[_shaped(kernel, "[0-9][^/\0]*") for kernel in _typed(raw["depmod"], list)],
        initramfs=_typed(raw["initramfs"], bool),
    )


def _change(raw: Any) -> Change:
    kernel = None if raw["kernel"] is None else _typed(raw["kernel"], str)
    return Change(_shaped(raw["path"], "/[^\0]+"), _state(raw["before"]), _state(raw["after"]), kernel)


def _state(raw: Any) -> FileState | None:
    if raw is None:
        return None
    return FileState(_shaped(raw["sha256"], "[0-9a-f]{64}"), *(_typed(raw[key], int) for key in ("mode", "uid", "gid")))


def _typed(value: Any, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _shaped(value: Any, pattern: str) -> str:
    text = _typed(value, str)
    if not re.fullmatch(pattern, text):
        raise ValueError(f"unexpected value {text[:80]!r}")
    return text
