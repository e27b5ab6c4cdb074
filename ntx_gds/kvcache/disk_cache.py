"""The disk cache keeps KV pages across restarts, in the SQLite file of --prompt-cache.

A row of `pages` is found by its tokens and its parent's key, which is a hash of all the tokens
before them. Its bytes are in `contents`, with a checksum. Damage to the file costs only a prefill.
A checkpoint of a recurrent state is stored as one page, however many tokens led to it.
"""

import hashlib
import sqlite3
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import Tokens, common_prefix_length
from ntx_gds.report import Reporter
from ntx_gds.sizes import KIB

FILE_NAME = "prompts.v1.sqlite"  # The version covers the tables, the keys and a page's layout.

_TOKEN_BYTES = 4
_LOCK_TIMEOUT_S = 30
# SQLite may add this much to each row, and one more byte for so many bytes of its data.
_ROW_OVERHEAD_BYTES = 5 * KIB
_BYTES_PER_OVERHEAD_BYTE = 512

# `used` is the time of the last use in nanoseconds, and `depth` is the page's index in its
# sequence. `bytes` is what the row counts against the size limit.
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA foreign_keys = ON;
    CREATE TABLE IF NOT EXISTS pages (
        id INTEGER PRIMARY KEY, parent BLOB, tokens BLOB, used INTEGER, depth INTEGER, \
bytes INTEGER,
        UNIQUE (parent, tokens)
    );
    CREATE TABLE IF NOT EXISTS contents (
        id INTEGER PRIMARY KEY REFERENCES pages ON DELETE CASCADE, crc INTEGER, data BLOB
    );
"""
# In sorted order, the page that shares the most leading tokens is one of the two neighbours.
_SELECT_NEIGHBOURS = """
    SELECT * FROM (
        SELECT id, tokens FROM pages WHERE parent = ?1 AND tokens < ?2 ORDER BY tokens DESC LIMIT 1
    )
    UNION ALL
    SELECT * FROM (
        SELECT id, tokens FROM pages WHERE parent = ?1 AND tokens >= ?2 ORDER BY tokens LIMIT 1
    )
"""
_SELECT_LONGEST_PREFIX = """
    SELECT id, tokens FROM pages
    WHERE parent = ?1 AND tokens = substr(?2, 1, length(tokens)) AND length(tokens) > ?3
    ORDER BY length(tokens) DESC LIMIT 1
"""
# This evicts the least recently used sequences, each from its last page to its first.
_EVICT_BEYOND_SIZE = """
    DELETE FROM pages WHERE id IN (
        SELECT id FROM (
            SELECT id, sum(bytes) OVER (ORDER BY used DESC, depth, id) AS total FROM pages
        )
        WHERE total > ?
    )
"""
_TOUCH_PAGE = "UPDATE pages SET used = ? WHERE parent = ? AND tokens = ?"
_INSERT_PAGE = "INSERT OR IGNORE INTO pages VALUES (NULL, ?, ?, ?, ?, ?)"
_INSERT_CONTENTS = "INSERT INTO contents VALUES (?, ?, ?)"


@dataclass(frozen=True)
class DiskCacheConfig:
    """Says where the disk cache is, and how large it may grow."""

    folder: Path
    max_bytes: int


class PageToSave(NamedTuple):
    """Names a page of the KV cache, and the tokens on it."""

    tokens: Tokens
    page: int


class StoredPage(NamedTuple):
    """Holds the bytes of a page or a checkpoint that was read from the file."""

    tokens: Tokens
    data: Array


def page_key(parent_key: bytes, tokens: Tokens) -> bytes:
    """Returns the key under which a page's children are filed.

    The first page's parent key is the model's identity, so no other model finds these pages.
    """
    return hashlib.sha256(parent_key + _pack(tokens)).digest()


class DiskCache:
    """Saves and finds pages in a folder that programs and models may share. Every call blocks.

    After a failure it warns once, and the run goes on without it.
    """

    def __init__(self, config: DiskCacheConfig, reporter: Reporter) -> None:
        self._path = config.folder / FILE_NAME
        self._max_bytes = config.max_bytes
        self._reporter = reporter
        try:
            config.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)  # The file holds prompts, so only its owner may read it.
            self._db = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_S)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise NtxError(
                f"Cannot use {config.folder} for --prompt-cache: {reason}. Name a writable folder."
            ) from None
        self._has_failed = False
        with self._transaction():
            self._db.executescript(_SCHEMA)
            self._db.execute(_EVICT_BEYOND_SIZE, [self._max_bytes])

    def close(self) -> None:
        self._db.close()

    def find_page(self, parent_key: bytes, tokens: Tokens, longer_than: int) -> StoredPage | None:
        """Reads the page that shares the most leading tokens, if that is over `longer_than`."""
        if self._has_failed:
            return None
        with self._transaction():
            best_id = None
            best_tokens: Tokens = ()
            best_length = longer_than
            neighbours = self._db.execute(_SELECT_NEIGHBOURS, [parent_key, _pack(tokens)])
            for row_id, packed_tokens in neighbours:
                stored_tokens = _unpack(packed_tokens)
                length = common_prefix_length(stored_tokens, tokens)
                if length > best_length:
                    best_id = row_id
                    best_tokens = stored_tokens
                    best_length = length
            if best_id is not None:
                return self._read_contents(parent_key, best_tokens, best_id)
        return None

    def find_checkpoint(self, key: bytes, tokens: Tokens, longer_than: int) -> StoredPage | None:
        """Reads the checkpoint of the longest prefix of `tokens`, if that is over `longer_than`."""
        if self._has_failed:
            return None
        with self._transaction():
            parameters = [key, _pack(tokens), _TOKEN_BYTES * longer_than]
            row = self._db.execute(_SELECT_LONGEST_PREFIX, parameters).fetchone()
            if row:
                row_id, packed_tokens = row
                self._db.execute("UPDATE pages SET used = ? WHERE id = ?", [time.time_ns(), row_id])
                return self._read_contents(key, _unpack(packed_tokens), row_id)
        return None

    def save_checkpoint(self, key: bytes, tokens: Tokens, state: Array) -> None:
        """Saves the recurrent state that follows `tokens`."""
        token_bytes = 2 * _TOKEN_BYTES * len(tokens)  # They are in the table and in its index.
        self.save_pages(
            root_key=key,
            pages=[PageToSave(tokens, page=0)],
            page_bytes=state.nbytes + token_bytes,
            read_page=lambda page: state.ravel(),
        )

    def save_pages(
        self,
        root_key: bytes,
        pages: Sequence[PageToSave],
        page_bytes: int,
        read_page: Callable[[int], Array],
    ) -> None:
        """Saves the pages of one sequence, from its first, as far as the size limit allows.

        `read_page` is called only for the pages that the file lacks.
        """
        if self._has_failed:
            return
        row_bytes = page_bytes + page_bytes // _BYTES_PER_OVERHEAD_BYTE + _ROW_OVERHEAD_BYTES
        now = time.time_ns()
        pages = pages[: self._max_bytes // row_bytes]
        parent_keys = [root_key]
        for tokens, _ in pages:
            parent_keys.append(page_key(parent_keys[-1], tokens))

        with self._transaction():
            missing_depths = []
            for depth, (tokens, _) in enumerate(pages):
                touched = self._db.execute(_TOUCH_PAGE, [now, parent_keys[depth], _pack(tokens)])
                if not touched.rowcount:
                    missing_depths.append(depth)

            bytes_to_keep = self._max_bytes - len(missing_depths) * row_bytes
            self._db.execute(_EVICT_BEYOND_SIZE, [bytes_to_keep])
            # Commit first, so that the journal need not hold what the new pages overwrite.
            self._db.commit()

            for depth in missing_depths:
                tokens, page = pages[depth]
                parent_key = parent_keys[depth]
                row = [parent_key, _pack(tokens), now, depth, row_bytes]
                inserted = self._db.execute(_INSERT_PAGE, row)
                if inserted.rowcount:  # Otherwise another program has just saved the page.
                    data = read_page(page).data
                    checksum = _checksum(parent_key, tokens, data)
                    self._db.execute(_INSERT_CONTENTS, [inserted.lastrowid, checksum, data])

    def _read_contents(self, parent_key: bytes, tokens: Tokens, row_id: int) -> StoredPage | None:
        """Reads a page's bytes. If they are damaged, it deletes the page and returns None."""
        row = self._db.execute("SELECT crc, data FROM contents WHERE id = ?", [row_id]).fetchone()
        if row:
            checksum, data = row
            if isinstance(data, bytes) and checksum == _checksum(parent_key, tokens, data):
                return StoredPage(tokens, np.frombuffer(data, np.uint8))
        self._db.execute("DELETE FROM pages WHERE id = ?", [row_id])
        return None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Commits at the end of the block. A failure ends the block, and turns the cache off."""
        try:
            with self._db:
                yield
        except (sqlite3.Error, struct.error, TypeError) as error:
            self._has_failed = True
            self._reporter.warn(
                f"The prompt cache {self._path} failed ({error}), so it is off until a restart. "
                "Free some disk space, or delete it."
            )


def _checksum(parent_key: bytes, tokens: Tokens, data: bytes | memoryview) -> int:
    key_checksum = zlib.crc32(page_key(parent_key, tokens))
    return zlib.crc32(data, key_checksum)


def _pack(tokens: Tokens) -> bytes:
    """Packs the tokens big-endian, so that the bytes sort as the tokens do."""
    return struct.pack(f">{len(tokens)}I", *tokens)


def _unpack(packed: bytes) -> Tokens:
    return struct.unpack(f">{len(packed) // _TOKEN_BYTES}I", packed)
