"""Reads the values of a GGUF header from the start of a file, within fixed limits."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType

from ntx_gds.errors import NtxError

MAX_HEADER_BYTES = 256 << 20
MAX_LIST_ITEMS = (
    4_000_000  # strings and inner arrays, over the whole header: each costs a Python object
)
MAX_NESTING = 4
READ_BYTES = 256 << 10  # and so the most tensor data that reading a header touches

_INNER_ARRAY_COST = 40  # in list items: an inner array takes that much longer to read than a string
_LENGTH = struct.Struct("<Q")
_NUMBER_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


def damaged(path: Path, problem: str) -> NtxError:
    return NtxError(f"{path} is damaged: {problem}. Download or convert it again.")


class HeaderReader:
    """A cursor over an open file. Bytes that are not UTF-8 survive in strings as surrogate escapes."""

    def __init__(self, path: Path, fd: int, size: int) -> None:
        self.path = path
        self.size = size
        self._fd = fd
        self._buffer = b""
        self._buffer_offset = 0  # where the buffer starts in the file
        self._at = 0  # in the buffer
        self._items_left = MAX_LIST_ITEMS

    @property
    def position(self) -> int:
        return self._buffer_offset + self._at

    def take(self, nbytes: int) -> bytes:
        if self._at + nbytes > len(self._buffer):
            self._refill(nbytes)
        self._at += nbytes
        return self._buffer[self._at - nbytes : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> str:
        return self.take(*self.unpack("<Q")).decode("utf-8", "surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            return self._array(depth + 1)
        return self.unpack(self._number_format(kind))[0]

    def _number_format(self, kind: int) -> str:
        if kind not in _NUMBER_FORMATS:
            raise damaged(self.path, f"unknown value type {kind} before byte {self.position:,}")
        return _NUMBER_FORMATS[kind]

    def _array(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise damaged(
                self.path, f"its header nests arrays deeper than the limit of {MAX_NESTING}"
            )
        kind, count = self.unpack("<IQ")
        if kind == GGUFValueType.STRING:
            self._spend_items(count, count)
            return self._strings(count)
        if kind == GGUFValueType.ARRAY:
            self._spend_items(count, count * _INNER_ARRAY_COST)
            return [self._array(depth + 1) for _ in range(count)]
        dtype = np.dtype(self._number_format(kind))
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _spend_items(self, count: int, cost: int) -> None:
        self._items_left -= cost
        if self._items_left < 0:
            raise damaged(
                self.path,
                f"a list of {count:,} items takes its header past the limit of {MAX_LIST_ITEMS:,} strings",
            )

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            strings.append(self.string())
            self._append_buffered_strings(strings, count - len(strings))
        return strings

    def _append_buffered_strings(self, strings: list[str], most: int) -> None:
        """The hot loop: a vocabulary and its merges are several hundred thousand strings."""
        buffer, at, limit, length_at = (
            self._buffer,
            self._at,
            len(self._buffer),
            _LENGTH.unpack_from,
        )
        for _ in range(most):
            start = at + 8
            if start > limit or (end := start + length_at(buffer, at)[0]) > limit:
                break
            strings.append(buffer[start:end].decode("utf-8", "surrogateescape"))
            at = end
        self._at = at

    def _refill(self, nbytes: int) -> None:
        start = self.position
        if start + nbytes > MAX_HEADER_BYTES:
            raise damaged(
                self.path,
                f"a value of {nbytes:,} bytes takes its header past the limit of {MAX_HEADER_BYTES:,} bytes",
            )
        if start + nbytes > self.size:
            raise self._cut_short(start + nbytes)
        buffer = self._buffer[self._at :]
        while len(buffer) < nbytes:
            chunk = os.pread(self._fd, max(nbytes - len(buffer), READ_BYTES), start + len(buffer))
            if not chunk:
                self.size = start + len(buffer)
                raise self._cut_short(start + nbytes)
            buffer += chunk
        self._buffer, self._buffer_offset, self._at = buffer, start, 0

    def _cut_short(self, needed: int) -> NtxError:
        return NtxError(
            f"{self.path} is cut short inside its header: expected at least {needed:,} bytes, found {self.size:,}. "
            "Download it again."
        )
