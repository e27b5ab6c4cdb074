"""Reads a command's text from -p, -f or stdin, and the files that its options name."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from ntx_gds.errors import NtxError
from ntx_gds.text_files import decode_lines, decode_text

MAX_TEXT_MIB = 16
MAX_TEXT_BYTES = MAX_TEXT_MIB << 20

_STDIN_NAME = "the input on stdin"


def read_text(prompt: str | None, file: Path | None) -> str:
    """Returns the text, with nothing stripped or translated but a byte order mark.

    With neither argument, it blocks until stdin ends.
    """
    if prompt is not None and file is not None:
        raise NtxError("both -p and -f were given. Give the text in one way only.")
    if prompt is not None:
        return prompt
    if file is not None:
        return read_file(file, "-f")
    if sys.stdin is None or sys.stdin.isatty():
        raise NtxError("no text was given. Use -p TEXT or -f FILE, or pipe it to stdin.")
    with _reading_stdin():
        return _read_stream(sys.stdin.buffer, _STDIN_NAME)


def read_stdin_lines() -> Iterator[str]:
    """Yields each line of stdin as it arrives, without its line end."""
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    with _reading_stdin():
        yield from decode_lines(stream, _STDIN_NAME, max_chars=MAX_TEXT_BYTES)


def read_file(file: Path, flag: str, max_mib: int = MAX_TEXT_MIB) -> str:
    """Returns the text of the file that an option names."""
    try:
        with file.open("rb") as stream:
            return _read_stream(stream, str(file), max_mib)
    except OSError as error:
        raise NtxError(
            f"cannot read {file}: {error.strerror}. Check the path given to {flag}."
        ) from None


@contextmanager
def _reading_stdin() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NtxError(f"cannot read stdin: {error.strerror}. Check its redirection.") from None


def _read_stream(stream: BinaryIO, name: str, max_mib: int = MAX_TEXT_MIB) -> str:
    max_bytes = max_mib << 20
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise NtxError(f"{name} is longer than the limit of {max_mib} MiB. Use a part of it.")
    return decode_text(data, name)
