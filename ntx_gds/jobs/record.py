"""The file beside the output that says which job its rows belong to."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_origin

from ntx_gds.errors import NtxError

VERSION = 1
_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Record:
    id: str  # part of every row's id
    seed: int
    model: str  # names are only for messages; the digests decide
    model_digest: str
    input: str
    input_digest: str
    options: dict[str, Any]  # those that change answers, by flag

    def difference(self, now: "Record") -> str | None:
        """Why rows of `now` cannot join this job's. A flag that is newer than the record counts as not given."""
        if now.model_digest != self.model_digest:
            return f"a different model ({self.model}, as it was then)"
        if now.input_digest != self.input_digest:
            return f"different input ({self.input}, as it was then)"
        for flag, value in now.options.items():
            if (before := self.options.get(flag)) != value:
                return f"{_spell(flag, before)}, and this run has {_spell(flag, value)}"
        return None


def record_path(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.ntx-job")


def write_record(path: Path, record: Record) -> None:
    """Need not be atomic: a record counts only once the output has something in it."""
    with path.open("w") as file:
        print(json.dumps({"version": VERSION, **asdict(record)}, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_record(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_BYTES))
        if (version := fields["version"]) > VERSION:
            raise NtxError(
                f"{path} has format {version}, from a newer ntx-gds. Upgrade to resume this job."
            )
        kinds: dict[str, Any] = {
            name: get_origin(kind) or kind for name, kind in Record.__annotations__.items()
        }
        if all(isinstance(fields[name], kind) for name, kind in kinds.items()):
            return Record(**{name: fields[name] for name in kinds})
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise NtxError(
        f"The job record {path} is damaged, so the job cannot resume. Restore it, or give -o a new file."
    )


def _spell(flag: str, value: object) -> str:
    if value is None:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value!r:.80}"
