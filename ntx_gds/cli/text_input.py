"""Reads a command's text from -p, -f or stdin, and its JSON schema from --json-schema."""

import sys
from pathlib import Path
from typing import Any, BinaryIO

from ntx_gds.errors import NtxError
from ntx_gds.protocol.body import parse_json

MAX_TEXT_MIB = 16
MAX_TEXT_BYTES = MAX_TEXT_MIB << 20

_BOM = "\ufeff"


def read_text(prompt: str | None, file: Path | None) -> str:
    """Returns the text byte for byte, with nothing stripped or translated.

    Bytes that are not UTF-8 become surrogate escapes. With neither argument, it blocks until stdin
    ends.
    """
    if prompt is not None and file is not None:
        raise NtxError("both -p and -f were given. Give the text in one way only.")
    if prompt is not None:
        return prompt
    if file is not None:
        return _read_file(file, "-f")
    if sys.stdin is None or sys.stdin.isatty():
        raise NtxError("no text was given. Use -p TEXT or -f FILE, or pipe it to stdin.")
    return _read_stream(sys.stdin.buffer, "the text on stdin")


def read_schema(argument: str) -> dict[str, Any]:
    """Parses the argument, which is the JSON itself or the name of a file that holds it."""
    if argument.lstrip().startswith("{"):
        text = argument
    else:
        text = _read_file(Path(argument), "--json-schema")
    try:
        schema = parse_json(text.removeprefix(_BOM))
    except NtxError as error:
        raise NtxError(f"--json-schema: {error}") from None
    if not isinstance(schema, dict):
        raise NtxError('--json-schema is not a JSON object. Give one such as {"type": "object"}.')
    return schema


def _read_file(file: Path, flag: str) -> str:
    try:
        with file.open("rb") as stream:
            return _read_stream(stream, str(file))
    except OSError as error:
        raise NtxError(
            f"cannot read {file}: {error.strerror}. Check the path given to {flag}."
        ) from None


def _read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise NtxError(f"{name} is longer than the limit of {MAX_TEXT_MIB} MiB. Use a part of it.")
    return data.decode("utf-8", "surrogateescape")
