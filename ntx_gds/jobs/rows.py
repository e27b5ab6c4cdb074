"""Result rows, as the OpenAI Batch API writes them. A row's id names its job and its line of the input."""

import json
import re
from dataclasses import dataclass
from typing import Any

CustomId = str | int | None


@dataclass(frozen=True)
class Answer:
    line: int
    custom_id: CustomId
    body: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    line: int
    custom_id: CustomId
    code: str
    message: str
    param: str | None = None


Result = Answer | Failure


def encode_row(job: str, result: Result) -> bytes:
    """All ASCII, so that no reader finds a line end inside it, and no terminal a command."""
    response = error = None
    if isinstance(result, Answer):
        response = {
            "status_code": 200,
            "request_id": f"req_{job}_{result.line}",
            "body": result.body,
        }
    else:
        message = f"Line {result.line}: {result.message}"
        error = {
            "code": result.code,
            "message": message,
            "param": result.param,
            "line": result.line,
        }
    row = {
        "id": f"batch_req_{job}_{result.line}",
        "custom_id": result.custom_id,
        "response": response,
        "error": error,
    }
    return json.dumps(row).encode() + b"\n"


def decode_row(job: str, data: bytes) -> tuple[int, bool] | None:
    """The input's line, and whether it failed. None if this is no row of the job."""
    try:
        row = json.loads(data)
        match = re.fullmatch(rf"batch_req_{re.escape(job)}_([1-9][0-9]{{0,17}})", row["id"])
        return (int(match[1]), row["error"] is not None) if match else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def starts_like_row(job: str, data: bytes) -> bool:
    start = f'{{"id": "batch_req_{job}_'.encode()
    return start.startswith(data[: len(start)].partition(b"\0")[0])
