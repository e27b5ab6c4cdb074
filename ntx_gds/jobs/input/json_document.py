"""Cuts a JSON array, or a run of objects in any layout, into entries. It holds one at a time."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn

from ntx_gds.errors import NtxError
from ntx_gds.jobs.input.file import BOM, MAX_ENTRY_CHARS, Entry, InputFile

_SPACE = re.compile(rf"[\s{BOM}]*")
# A value that ends this near the end of the buffer may be the start of a number or a keyword.
_MARGIN_CHARS = 16
# This only finds where a value ends, so it leaves alone the integers that are too long to convert.
_DECODER = json.JSONDecoder(parse_int=str)


def read_document(file: InputFile) -> Iterator[Entry]:
    """Yields the text of each value. Raises NtxError where the file stops being valid."""
    scanner = _Scanner(file)
    if scanner.take("["):
        yield from _array_items(scanner)
        if scanner.peek():
            scanner.fail("There is more after the array")
        return

    while scanner.peek():
        if scanner.peek() != "{":
            scanner.fail("Expecting an object")
        yield scanner.take_value()
        scanner.take(",")


def _array_items(scanner: "_Scanner") -> Iterator[Entry]:
    while not scanner.take("]"):
        if not scanner.peek():
            scanner.fail("The file ends before its array does")
        yield scanner.take_value()
        if scanner.peek() not in ("]", "") and not scanner.take(","):
            scanner.fail("Expecting ',' or ']'")


class _Scanner:
    """Moves through the text of a file, of which it buffers little more than the next value."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._chunks = file.chunks()
        self._buffer = ""
        self._position = 0
        self._line = 1  # This is the line that `_position` is on.

    def peek(self) -> str:
        """Skips whitespace. Returns the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space
            self._advance_to(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Skips the character if it comes next, and tells whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def take_value(self) -> Entry:
        self.peek()
        length = self._measure_value()
        end = self._position + length
        entry = Entry(self._line, self._buffer[self._position : end])
        self._file.check_text(entry.text, entry.line)
        self._advance_to(end)
        return entry

    def fail(self, cause: str) -> NoReturn:
        """Refuses the file for what is at the current position."""
        upcoming = self._buffer[self._position : self._position + _MARGIN_CHARS]
        self._file.check_text(upcoming, self._line)
        place = f"at {upcoming!r}" if upcoming else "at its end"
        raise NtxError(
            f"{self._file.path} is not valid JSON at line {self._line:,}: {cause}. "
            f"Correct it {place}."
        )

    def _measure_value(self) -> int:
        """Reads until the buffer has the whole of the next value, and returns its length."""
        while True:
            try:
                _, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                self.fail("It nests too deeply")
            except json.JSONDecodeError as error:
                is_open_string = error.msg.startswith("Unterminated string")
                may_go_on = is_open_string or self._is_near_end(error.pos)
                offset = error.pos - self._position
                if not (may_go_on and self._read_more()):
                    self._advance_to(self._position + offset)
                    self.fail(error.msg.removesuffix(" at").removesuffix(" starting"))
            else:
                length = end - self._position
                if not (self._is_near_end(end) and self._read_more()):
                    return length

    def _is_near_end(self, position: int) -> bool:
        return position + _MARGIN_CHARS > len(self._buffer)

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is parsed only a few times.

        It returns false at the end of the file.
        """
        unread = self._buffer[self._position :]
        if len(unread) > MAX_ENTRY_CHARS + _MARGIN_CHARS:
            raise NtxError(
                f"The value on line {self._line:,} of {self._file.path} is longer than the limit "
                f"of {MAX_ENTRY_CHARS:,} characters for one request. Shorten it."
            )
        new_chunks = []
        num_new_chars = 0
        for chunk in self._chunks:
            new_chunks.append(chunk)
            num_new_chars += len(chunk)
            if num_new_chars >= len(unread):
                break
        self._buffer = unread + "".join(new_chunks)
        self._position = 0
        return num_new_chars > 0

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position
