"""Reads the items of an input file, after checking all of it once."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ntx_gds.errors import NtxError
from ntx_gds.jobs.cut_short import wants_json
from ntx_gds.jobs.defaults import JobDefaults
from ntx_gds.jobs.input.file import Entry, InputFile
from ntx_gds.jobs.input.items import parse_entry
from ntx_gds.jobs.input.layout import find_layout
from ntx_gds.jobs.rows import BatchItem, Failure, Label
from ntx_gds.report import Reporter

_ID_HASH_BYTES = 16


class ItemReader:
    """Reads a file's items as often as needed, and keeps none of them in memory.

    Making one reads the whole file, to count the items and find repeated ids. It needs no model,
    and it raises NtxError for a file that has nothing to answer.
    """

    def __init__(self, file: InputFile, defaults: JobDefaults) -> None:
        self.file = file
        self.layout = find_layout(file)
        self.num_items = 0  # This counts invalid items too.
        self._defaults = defaults
        self._wants_json = bytearray(1)  # An item's number is its index.
        self._num_invalid = 0
        self._first_invalid: Failure | None = None
        self._num_ignoring: Counter[str] = Counter()  # This counts items by their warning.

        ids = _IdIndex()
        for number, entry in self._numbered_entries():
            parsed = parse_entry(entry, number, self.layout, file, text_is_chat=not defaults.raw)
            self._count(parsed)
            if self.layout.is_json or self.layout.header:
                ids.add(parsed.label)
        self._first_line_with_id = ids.find_duplicates()
        self._check_has_requests()

    @property
    def last_number(self) -> int:
        return len(self._wants_json) - 1

    def wants_json(self, number: int) -> bool:
        """Tells whether an item itself asks for an answer in JSON."""
        return bool(self._wants_json[number])

    def read(
        self, is_wanted: Callable[[int], bool], *, text_is_chat: bool
    ) -> Iterator[BatchItem | Failure]:
        """Parses the items whose numbers are wanted, in order.

        With `text_is_chat`, an entry that is plain text is a user's message, and else a raw prompt.
        """
        for number, entry in self._numbered_entries():
            if not is_wanted(number):
                continue
            parsed = parse_entry(entry, number, self.layout, self.file, text_is_chat=text_is_chat)
            first_line = self._first_line_with_id.get(number)
            if first_line is None:
                yield parsed
            else:
                yield _duplicate_id_failure(parsed.label, first_line)

    def report(self, reporter: Reporter) -> None:
        """Says, once for the whole file, what is skipped or will fail."""
        header = self.layout.header
        if header and header.num_rows_above:
            reporter.note(f"Skipping the title above the header on line {header.last_line}.")
        if header and header.unused_columns:
            reporter.note(
                f"Reading only the prompt and id columns, and not {header.unused_columns!r:.120}."
            )
        if self._first_invalid:
            reporter.warn(
                f"{self._num_invalid:,} of {self.num_items:,} requests cannot be read. "
                f"{self._first_invalid.located_message} Then give -o a new file."
            )
        for warning, count in self._num_ignoring.items():
            reporter.warn(f"For {count:,} of {self.num_items:,} requests, {warning}")

    def _numbered_entries(self) -> Iterator[tuple[int, Entry]]:
        """Numbers the entries by their lines where each line is one, and else by their order."""
        for position, entry in enumerate(self.layout.entries(self.file), 1):
            number = entry.line if self.layout.kind == "lines" else position
            yield number, entry

    def _count(self, parsed: BatchItem | Failure) -> None:
        number = parsed.label.number
        self.num_items += 1
        self._wants_json += bytes(number - self.last_number)
        if isinstance(parsed, Failure):
            self._num_invalid += 1
            self._first_invalid = self._first_invalid or parsed
        elif self.layout.is_json:
            self._wants_json[number] = wants_json(parsed.body)
            self._num_ignoring.update(self._defaults.describe_ignored(parsed))

    def _check_has_requests(self) -> None:
        if self.num_items == 0:
            raise NtxError(f"{self.file.path} has no requests. Put at least one in it.")
        if self._first_invalid and self._num_invalid == self.num_items:
            raise NtxError(
                f"{self.file.path} has no request that can be read. "
                f"{self._first_invalid.located_message}"
            )


@contextmanager
def open_input(
    path: Path, defaults: JobDefaults, encoding: str | None = None
) -> Iterator[ItemReader]:
    """Checks the input, and holds it open inside the block. `encoding` is that of --encoding."""
    with closing(InputFile(path, encoding)) as file:
        yield ItemReader(file, defaults)


class _IdIndex:
    """Finds repeated custom ids. Its packed arrays take a fraction of the memory of a set."""

    def __init__(self) -> None:
        self._hashes = bytearray()
        self._places = bytearray()  # Each item has its number and line, as little-endian int64.

    def add(self, label: Label) -> None:
        id_bytes = ascii(str(label.custom_id)).encode()
        self._hashes += hashlib.blake2b(id_bytes, digest_size=_ID_HASH_BYTES).digest()
        self._places += label.number.to_bytes(8, "little")
        self._places += label.line.to_bytes(8, "little")

    def find_duplicates(self) -> dict[int, int]:
        """Maps the number of each item whose id came before to the first line with that id."""
        hashes = np.frombuffer(self._hashes, f"S{_ID_HASH_BYTES}")
        places = np.frombuffer(self._places, "<i8").reshape(-1, 2)
        order = np.argsort(hashes, kind="stable")  # Equal ids stay in the order of their items.
        sorted_hashes = hashes[order]
        equals_next = sorted_hashes[:-1] == sorted_hashes[1:]

        first_lines: dict[int, int] = {}
        for index in np.flatnonzero(equals_next):
            earlier_number, earlier_line = places[order[index]].tolist()
            later_number, _ = places[order[index + 1]].tolist()
            first_lines[later_number] = first_lines.get(earlier_number, earlier_line)
        return first_lines


def _duplicate_id_failure(label: Label, first_line: int) -> Failure:
    # The row gets no custom_id, so that a join on the id finds only the first item's answer.
    message = f"The id {label.custom_id!r} is also on line {first_line}. Give each request its own."
    return Failure(label._replace(custom_id=None), "duplicate_custom_id", message, "custom_id")
