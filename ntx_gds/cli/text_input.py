"""Takes a command's text from -p, -f or stdin, and its schema."""

import sys
from pathlib import Path
from typing import Any, BinaryIO

from ntx_gds.errors import NtxError
from ntx_gds.protocol.body import parse_json

MAX_TEXT_BYTES = 16 << 20


def read_text(prompt: str | None, file: Path | None) -> str:
    """Byte-exact: nothing is stripped or translated, and bytes that are not UTF-8 become surrogate escapes."""
    if prompt is not None and file is not None:
        raise NtxError("both -p and -f were given. Give the text in one way only.")
    if prompt is not None:
        return prompt
    if file is not None:
        return _read_file(file, "-f")
    if sys.stdin is None or sys.stdin.isatty():
        raise NtxError("no text was given. Use -p TEXT or -f FILE, or pipe it to stdin.")
    return _read(sys.stdin.buffer, "the text on stdin")


def read_schema(argument: str) -> dict[str, Any]:
    """The JSON itself, or the name of a file that holds it."""
    text = (
        argument
        if argument.lstrip().startswith("{")
        else _read_file(Path(argument), "--json-schema")
    )
    try:
        schema = parse_json(text.removeprefix("\ufeff"))
    except NtxError as error:
        raise NtxError(f"--json-schema: {error}") from None
    if not isinstance(schema, dict):
        raise NtxError('--json-schema is not a JSON object. Give one such as {"type": "object"}.')
    return schema


def _read_file(file: Path, option: str) -> str:
    try:
        with file.open("rb") as stream:
            return _read(stream, str(file))
    except OSError as error:
        raise NtxError(
            f"cannot read {file}: {error.strerror}. Check the path given to {option}."
        ) from None


def _read(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise NtxError(
            f"{name} is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a part of it."
        )
    return data.decode("utf-8", "surrogateescape")
