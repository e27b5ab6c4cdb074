"""A search reads the pages that continue a prompt's cached prefix, on the disk cache's thread."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.disk_saver import checkpoint_key
from ntx_gds.kvcache.page_file import PageFile, Row, page_key
from ntx_gds.kvcache.pages import Tokens, first_window_page


class LegacyKey(NamedTuple):
    """Says where format 1 filed a model's pages. It proves nothing (see legacy_pages.py)."""

    model_key: bytes
    changed_ns: int  # The model's files have not changed since this time.


class StoredPage(NamedTuple):
    """Holds a page or a checkpoint that was read from the file.

    A legacy page may be used only if the tokens at `offsets_to_check` give the same KV again.
    """

    row: Row
    data: Array
    offsets_to_check: tuple[int, ...] = ()


class _Match(NamedTuple):
    row: Row
    end: int  # The prompt's tokens match up to this position.
    is_legacy: bool


@dataclass
class Found:
    """Holds the result of a search. Unless it `is_complete`, the file has more to give."""

    first_index: int = 0  # This is the index of the first of the pages in their sequence.
    pages: list[StoredPage] = field(default_factory=list)
    checkpoint: StoredPage | None = None
    is_complete: bool = True
    length_on_disk: int = 0  # The file has so many of the tokens, though maybe not their windows.


@dataclass(frozen=True)
class Search:
    """Looks for more of a prompt than the prefix cache has in memory.

    Attributes:
        tokens: The prompt, without its last token.
        num_matched: After so many of them, memory has all that a prefill needs.
        num_in_tree: Memory has so many of them in page group 0.
        windows: The sliding window of each page group from 1 on.
        checkpoint_lengths: The prefixes that have a checkpoint in RAM, if the model is recurrent.
        max_bytes: No further page is read once this much has been, but to complete the last
            window. With 0, the result only says whether there is anything to read.
    """

    disk_cache: DiskCache
    model_key: bytes
    legacy_key: LegacyKey | None
    tokens: Tokens
    num_matched: int
    num_in_tree: int
    windows: Sequence[int]
    checkpoint_lengths: list[int] | None
    max_bytes: int

    def run(self, file: PageFile) -> Found:
        found = Found()
        num_matched = self._read_pages(file, found)
        if found.is_complete and self.checkpoint_lengths is not None:
            in_ram = [length for length in self.checkpoint_lengths if length <= num_matched]
            self._read_checkpoint(file, found, self.tokens[:num_matched], max(in_ram, default=0))
        return found

    def _read_pages(self, file: PageFile, found: Found) -> int:
        """Adds pages to `found`. Returns how many tokens match, with those."""
        matches = self._resumable_matches(file, found)
        if not matches:
            return self.num_matched
        first_matched = self.num_matched // PAGE_SIZE
        last_window = first_window_page(self.windows, matches[-1].end)
        # Before the last window, only group 0 is needed. But a legacy page's check reads it all.
        has_legacy = any(match.is_legacy for match in matches)
        found.first_index = first_matched
        if not has_legacy:
            found.first_index = max(first_matched, min(self.num_in_tree // PAGE_SIZE, last_window))

        num_matched = self.num_matched
        bytes_read = 0
        for index in range(found.first_index, first_matched + len(matches)):
            # The next search would start again at the last window's first page.
            may_stop = index <= last_window or has_legacy or not found.pages
            if bytes_read >= self.max_bytes and may_stop:
                found.is_complete = False
                break
            row, end, is_legacy = matches[index - first_matched]
            data = self._read(file, row)
            if data is None:
                break
            offsets = _offsets_to_check(file, row) if is_legacy else ()
            found.pages.append(StoredPage(row, data, offsets))
            bytes_read += data.nbytes
            num_matched = end
        return num_matched

    def _resumable_matches(self, file: PageFile, found: Found) -> list[_Match]:
        """Lists the rows from the page of `num_matched` on, as far as a prefill could start."""
        matches: list[_Match] = []
        num_resumable = 0
        last_gap = -1  # This is the index of the latest page that lacks its windows.
        parent_key = self.model_key
        legacy_parent_key = self.legacy_key.model_key if self.legacy_key else b""
        for index, start in enumerate(range(0, len(self.tokens), PAGE_SIZE)):
            tokens = self.tokens[start : start + PAGE_SIZE]
            if self.num_matched < start + len(tokens):
                row, length = self._best_match(file, parent_key, legacy_parent_key, tokens)
                if row is None or start + length <= self.num_matched:
                    break
                is_legacy = row.parent_key != parent_key
                if is_legacy and last_gap >= 0:
                    break
                if file.lacks_windows(row):
                    if not self.windows:  # With the KV cache in RAM, a page has every layer.
                        break
                    last_gap = index
                found.length_on_disk = start + length
                matches.append(_Match(row, start + length, is_legacy))
                if last_gap < first_window_page(self.windows, start + length):
                    num_resumable = len(matches)
                if length < PAGE_SIZE:
                    break
            parent_key = page_key(parent_key, tokens)
            legacy_parent_key = page_key(legacy_parent_key, tokens)
        return matches[:num_resumable]

    def _best_match(
        self, file: PageFile, parent_key: bytes, legacy_parent_key: bytes, tokens: Tokens
    ) -> tuple[Row | None, int]:
        row, length = file.best_match(parent_key, tokens)
        if self.legacy_key and length < len(tokens):
            legacy_row, legacy_length = file.best_match(legacy_parent_key, tokens)
            is_recent = legacy_row and legacy_row.used_ns > self.legacy_key.changed_ns
            if is_recent and legacy_length > length:
                return legacy_row, legacy_length
        return row, length

    def _read_checkpoint(
        self, file: PageFile, found: Found, tokens: Tokens, longer_than: int
    ) -> None:
        key = checkpoint_key(self.model_key)
        row = file.longest_prefix(key, tokens, longer_than)
        if row is None:
            return
        if not self.max_bytes:
            found.is_complete = False
            return
        data = self._read(file, row)
        if data is not None:
            found.checkpoint = StoredPage(row, data)
            self.disk_cache.try_write(
                partial(PageFile.touch, root_key=key, pages=[row.tokens], used_ns=time.time_ns())
            )

    def _read(self, file: PageFile, row: Row) -> Array | None:
        """Reads a row's bytes. A damaged row is deleted, so that it can be saved again."""
        data = file.read(row)
        if data is None:
            self.disk_cache.try_write(partial(PageFile.delete, row=row))
        return data


def _offsets_to_check(file: PageFile, row: Row) -> tuple[int, ...]:
    """Chooses tokens of a legacy page, so that every run that computed a part of it has one.

    The leading tokens that it shares with another page may be copies from any number of runs. One
    run computed all the rest. The first token is checked in case that other page was evicted.
    """
    _, num_shared = file.best_other_match(row.parent_key, row.tokens)
    last_offset = len(row.tokens) - 1
    return tuple(sorted({0, *range(num_shared), last_offset}))
