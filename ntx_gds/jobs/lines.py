"""Reads the input's lines as often as needed, in whichever encoding and line ends it has."""

import codecs
import hashlib
import io
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ntx_gds.errors import NtxError

MAX_LINE_CHARS = 16 << 20

_READ_LIMIT_CHARS = (
    MAX_LINE_CHARS + 2
)  # A line of the greatest length may have a BOM and a newline.
_HASH_BLOCK_BYTES = 256 << 10
_BOM = "\ufeff"
_MARK_ERRORS = "ntx-mark"


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Replaces undecodable bytes with a lone surrogate, which no valid text decodes to."""
    return "\udcff", getattr(error, "end", 0)


codecs.register_error(_MARK_ERRORS, _mark_undecodable)


class Line(NamedTuple):
    """A line's number starts at 1 and counts blank lines too.

    A text that was cut is still longer than MAX_LINE_CHARS.
    """

    number: int
    text: str


class LineFile:
    """Iterates over a file's lines, and raises NtxError if its content changes meanwhile.

    It holds the file open, so renaming another over it is harmless. Only one iteration may be
    under way at a time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open_regular_file(path)
        first_bytes = self._file.peek(4)[:4]
        encoding = json.detect_encoding(first_bytes)
        self.encoding = encoding.removesuffix("-sig").upper()
        self._text = io.TextIOWrapper(self._file, encoding, errors=_MARK_ERRORS)
        self._size_and_mtime = self._stat()
        self.digest = self._hash()

    def close(self) -> None:
        self._text.close()

    def __iter__(self) -> Iterator[Line]:
        """Yields the lines that are not blank, from the start of the file."""
        self._text.seek(0)
        for number, text in enumerate(iter(self._read_line, ""), 1):
            # Any line may start with a BOM, since files get concatenated.
            if text.strip(_BOM).strip():
                yield Line(number, text.removesuffix("\n").removeprefix(_BOM))

    def _read_line(self) -> str:
        """Reads a line, and skips whatever exceeds the limit. Returns "" at the end of the file."""
        text = self._text.readline(_READ_LIMIT_CHARS)
        last_read = text
        while len(last_read) == _READ_LIMIT_CHARS and not last_read.endswith("\n"):
            last_read = self._text.readline(_READ_LIMIT_CHARS)
        self._check_unchanged()
        return text

    def _check_unchanged(self) -> None:
        size_and_mtime = self._stat()
        if size_and_mtime == self._size_and_mtime:
            return
        if self._hash() != self.digest:
            raise NtxError(
                f"{self.path} changed while the job ran. "
                "Restore it, and run the same command to resume."
            )
        self._size_and_mtime = size_and_mtime

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _hash(self) -> str:
        """Hashes the whole file, without moving the position of an iteration."""
        digest = hashlib.sha256()
        offset = 0
        while block := os.pread(self._file.fileno(), _HASH_BLOCK_BYTES, offset):
            digest.update(block)
            offset += len(block)
        return digest.hexdigest()


def _open_regular_file(path: Path) -> io.BufferedReader:
    try:
        # Check before opening, because opening a pipe waits for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise NtxError(
                f"{path} is not a regular file. "
                "A job reads its input more than once, so save it to a file."
            )
        return path.open("rb")
    except OSError as error:
        raise NtxError(f"cannot read {path}: {error.strerror}. Check the input's path.") from None
