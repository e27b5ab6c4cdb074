"""A search reads the pages that continue a prompt's cached prefix, on the disk cache's thread."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.disk_saver import checkpoint_key
from ntx_gds.kvcache.page_file import PageFile, Row, page_key
from ntx_gds.kvcache.pages import Tokens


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


@dataclass
class Found:
    """Holds the result of a search. Unless it `is_complete`, the file has more to give."""

    pages: list[StoredPage] = field(default_factory=list)
    checkpoint: StoredPage | None = None
    is_complete: bool = True


@dataclass(frozen=True)
class Search:
    """Looks for more of a prompt than the prefix cache has in memory.

    Attributes:
        tokens: The prompt, without its last token.
        num_matched: How many of them memory has. The first page found is the one they end in.
        checkpoint_lengths: The prefixes that have a checkpoint in RAM, if the model is recurrent.
        max_bytes: No further page is read once this much has been. With 0, the result only says
            whether there is anything to read.
    """

    disk_cache: DiskCache
    model_key: bytes
    legacy_key: LegacyKey | None
    tokens: Tokens
    num_matched: int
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
        num_matched = self.num_matched
        bytes_read = 0
        parent_key = self.model_key
        legacy_parent_key = self.legacy_key.model_key if self.legacy_key else b""
        for start in range(0, len(self.tokens), PAGE_SIZE):
            tokens = self.tokens[start : start + PAGE_SIZE]
            if num_matched < start + len(tokens):
                row, length = self._best_match(file, parent_key, legacy_parent_key, tokens)
                if row is None or start + length <= num_matched:
                    break
                if bytes_read >= self.max_bytes:
                    found.is_complete = False
                    break
                data = self._read(file, row)
                if data is None:
                    break
                offsets = () if row.parent_key == parent_key else _offsets_to_check(file, row)
                found.pages.append(StoredPage(row, data, offsets))
                bytes_read += data.nbytes
                num_matched = start + length
                if length < PAGE_SIZE:
                    break
            parent_key = page_key(parent_key, tokens)
            legacy_parent_key = page_key(legacy_parent_key, tokens)
        return num_matched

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
