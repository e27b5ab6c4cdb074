"""The job record is a file beside the output that says which job its rows belong to."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, InstanceOf

from ntx_gds.errors import NtxError

VERSION = 1
_MAX_FILE_BYTES = 16 << 20


class JobRecord(BaseModel):
    """Identifies a job. The fields' names and order are the file's format.

    The digests decide whether a run may resume the job. The two paths are only for messages.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    id: str  # This is part of every row's id.
    seed: InstanceOf[int]  # Unlike a strict int, this also takes a JSON boolean.
    model: str
    model_digest: str
    input: str
    input_digest: str
    options: dict[str, Any]  # These are the options that change answers, by flag.

    def describe_difference(self, current: "JobRecord") -> str | None:
        """Says why the current run cannot add rows to this job, or returns None if it can.

        A flag that is newer than this record counts as not given in it.
        """
        if current.model_digest != self.model_digest:
            return f"a different model ({self.model}, as it was then)"
        if current.input_digest != self.input_digest:
            return f"different input ({self.input}, as it was then)"
        for flag, value in current.options.items():
            recorded = self.options.get(flag)
            if recorded != value:
                before = _describe_option(flag, recorded)
                now = _describe_option(flag, value)
                return f"{before}, and this run has {now}"
        return None


def record_path(output_path: Path) -> Path:
    """Returns where the record of an output is, under whichever symbolic link names the output."""
    return Path(f"{os.path.realpath(output_path)}.ntx-job")


def write_record(path: Path, record: JobRecord) -> None:
    """Writes the record, and waits until it and its folder are on the disk.

    This need not be atomic, because a record counts only once the output has something in it.
    """
    fields = {"version": VERSION, **record.model_dump()}
    with path.open("w") as file:
        print(json.dumps(fields, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_record(path: Path) -> JobRecord:
    """Reads a record. Raises NtxError if it is damaged, or if a newer release wrote it."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    try:
        # Pydantic's own parser refuses lone surrogates, which a path that is not UTF-8 has.
        fields = json.loads(data)
        version = fields["version"]
        if version > VERSION:
            raise NtxError(
                f"{path} has format {version}, from a newer ntx-gds. Upgrade to resume this job."
            )
        return JobRecord.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise NtxError(
            f"The job record {path} is damaged, so the job cannot resume. "
            "Restore it, or give -o a new file."
        ) from None


def _describe_option(flag: str, value: object) -> str:
    if value is None:
        return f"no {flag}"
    if value is True:
        return flag
    return f"{flag} {value!r:.80}"
