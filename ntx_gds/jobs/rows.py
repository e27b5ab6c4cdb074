"""Encodes results as the OpenAI Batch API's rows. A row's id names its job and its input line."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

CustomId = str | int | None

_LINE_NUMBER_PATTERN = "[1-9][0-9]{0,17}"


@dataclass(frozen=True)
class Answer:
    """An answer holds the API's response body for one line of the input."""

    line: int
    custom_id: CustomId
    body: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """A failure says why a line of the input got no answer, in the fields of an API error."""

    line: int
    custom_id: CustomId
    code: str
    message: str
    param: str | None = None


Result = Answer | Failure


class RowStatus(NamedTuple):
    """This is all that a resumed job needs to know of an existing row."""

    line: int
    failed: bool


def encode_row(job_id: str, result: Result) -> bytes:
    """Encodes a row, with its newline.

    It is all ASCII, so that no reader finds a line end inside it, and no terminal a command.
    """
    row: dict[str, Any] = {
        "id": f"{_row_id_prefix(job_id)}{result.line}",
        "custom_id": result.custom_id,
        "response": None,
        "error": None,
    }
    if isinstance(result, Answer):
        row["response"] = {
            "status_code": 200,
            "request_id": f"req_{job_id}_{result.line}",
            "body": result.body,
        }
    else:
        row["error"] = {
            "code": result.code,
            "message": f"Line {result.line}: {result.message}",
            "param": result.param,
            "line": result.line,
        }
    return json.dumps(row).encode() + b"\n"


def decode_row(job_id: str, data: bytes) -> RowStatus | None:
    """Decodes a line of the output. Returns None if it is not a row of this job."""
    id_pattern = f"{re.escape(_row_id_prefix(job_id))}({_LINE_NUMBER_PATTERN})"
    try:
        row = json.loads(data)
        match = re.fullmatch(id_pattern, row["id"])
        if not match:
            return None
        return RowStatus(line=int(match[1]), failed=row["error"] is not None)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def starts_like_row(job_id: str, data: bytes) -> bool:
    """Tells whether the data, up to its first zero byte, could start a row of this job."""
    expected = f'{{"id": "{_row_id_prefix(job_id)}'.encode()
    found = data[: len(expected)].partition(b"\0")[0]
    return expected.startswith(found)


def _row_id_prefix(job_id: str) -> str:
    return f"batch_req_{job_id}_"
