"""Reads the input's lines, as often as needed, whatever encoding and line ends it was saved with."""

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

# No valid text decodes to a lone surrogate, so one marks the lines that have undecodable bytes.
codecs.register_error("ntx-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int  # from 1, blank lines included
    text: str  # longer than MAX_LINE_CHARS if it was cut


class LineFile:
    """Holds the file open, so renaming another over it is harmless. One iteration at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, _open(path)
        encoding = json.detect_encoding(self._file.peek(4)[:4])
        self.encoding = encoding.removesuffix("-sig").upper()
        self._text = io.TextIOWrapper(self._file, encoding, "ntx-mark")
        self._stamp = self._read_stamp()
        self.digest = self._hash()

    def close(self) -> None:
        self._text.close()

    def __iter__(self) -> Iterator[Line]:
        """Leaves out blank lines."""
        self._text.seek(0)
        number = 0
        while text := self._read_line():
            number += 1
            if text.strip("\ufeff").strip():
                yield Line(
                    number, text.removesuffix("\n").removeprefix("\ufeff")
                )  # joined files have several BOMs

    def _read_line(self) -> str:
        rest = text = self._text.readline(MAX_LINE_CHARS + 2)
        while len(rest) == MAX_LINE_CHARS + 2 and not rest.endswith("\n"):
            rest = self._text.readline(MAX_LINE_CHARS + 2)
        self._check_unchanged()
        return text

    def _check_unchanged(self) -> None:
        if (stamp := self._read_stamp()) == self._stamp:
            return
        if self._hash() != self.digest:
            raise NtxError(
                f"{self.path} changed while the job ran. Restore it, and run the same command to resume."
            )
        self._stamp = stamp

    def _read_stamp(self) -> tuple[int, int]:
        info = os.fstat(self._file.fileno())
        return info.st_size, info.st_mtime_ns

    def _hash(self) -> str:
        digest, offset = hashlib.sha256(), 0
        while block := os.pread(self._file.fileno(), 1 << 18, offset):
            digest.update(block)
            offset += len(block)
        return digest.hexdigest()


def _open(path: Path) -> io.BufferedReader:
    try:
        if not stat.S_ISREG(
            path.stat().st_mode
        ):  # before opening: opening a pipe waits for a writer
            raise NtxError(
                f"{path} is not a regular file. A job reads its input more than once, so save it to a file."
            )
        return path.open("rb")
    except OSError as error:
        raise NtxError(f"cannot read {path}: {error.strerror}. Check the input's path.") from None
