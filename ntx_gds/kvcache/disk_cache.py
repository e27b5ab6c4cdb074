"""Keeps pages of the KV cache across restarts, in an SQLite file. Any damage costs only the reading of a prompt."""

import hashlib
import sqlite3
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import Tokens, common_length
from ntx_gds.report import Reporter

FILE_NAME = "prompts.v1.sqlite"  # the version covers the tables, the keys and the layout of a page
_ROW_BYTES = 5 << 10  # what SQLite may add to a page
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA foreign_keys = ON;
    CREATE TABLE IF NOT EXISTS pages (
        id INTEGER PRIMARY KEY, parent BLOB, tokens BLOB, used INTEGER, depth INTEGER, bytes INTEGER,
        UNIQUE (parent, tokens)
    );
    CREATE TABLE IF NOT EXISTS contents (
        id INTEGER PRIMARY KEY REFERENCES pages ON DELETE CASCADE, crc INTEGER, data BLOB
    );
"""
_NEIGHBOURS = """
    SELECT * FROM (SELECT id, tokens FROM pages WHERE parent = ?1 AND tokens < ?2 ORDER BY tokens DESC LIMIT 1)
    UNION ALL SELECT * FROM (SELECT id, tokens FROM pages WHERE parent = ?1 AND tokens >= ?2 ORDER BY tokens LIMIT 1)
"""
_LONGEST_PREFIX = """
    SELECT tokens, id FROM pages WHERE parent = ?1 AND tokens = substr(?2, 1, length(tokens)) AND length(tokens) > ?3
    ORDER BY length(tokens) DESC LIMIT 1
"""
_TRIM = """
    DELETE FROM pages WHERE id IN (
        SELECT id FROM (SELECT id, sum(bytes) OVER (ORDER BY used DESC, depth, id) AS total FROM pages) WHERE total > ?
    )
"""


@dataclass(frozen=True)
class DiskCacheConfig:
    folder: Path
    max_bytes: int


def page_key(parent: bytes, tokens: Tokens) -> bytes:
    """The first page's parent is the model's identity, so no other model finds these pages."""
    return hashlib.sha256(parent + _pack(tokens)).digest()


class DiskCache:
    """Programs and models may share a folder. After a failure it warns, and the run goes on without it."""

    def __init__(self, cache: DiskCacheConfig, reporter: Reporter) -> None:
        self._path, self._max_bytes, self._reporter = (
            cache.folder / FILE_NAME,
            cache.max_bytes,
            reporter,
        )
        try:
            cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)  # it holds prompts
            self._db = sqlite3.connect(self._path, timeout=30)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise NtxError(
                f"Cannot use {cache.folder} for --prompt-cache: {reason}. Name a writable folder."
            ) from None
        self._works = True
        with self._transaction():
            self._db.executescript(_SCHEMA)
            self._db.execute(_TRIM, [self._max_bytes])

    def close(self) -> None:
        self._db.close()

    def closest(self, parent: bytes, tokens: Tokens, beyond: int) -> tuple[Tokens, Array] | None:
        """The page that agrees for longest, if that is for more than `beyond` tokens."""
        if not self._works:
            return None
        with self._transaction():
            near = [
                (_unpack(own), row)
                for row, own in self._db.execute(_NEIGHBOURS, [parent, _pack(tokens)])
            ]
            own, row = max(near, key=lambda pair: common_length(pair[0], tokens), default=((), 0))
            if common_length(own, tokens) > beyond:
                return self._contents(parent, own, row)
        return None

    def longest_prefix(
        self, parent: bytes, tokens: Tokens, beyond: int
    ) -> tuple[Tokens, Array] | None:
        """Of what `save_whole` has kept, if that is longer than `beyond` tokens."""
        if not self._works:
            return None
        with self._transaction():
            if found := self._db.execute(
                _LONGEST_PREFIX, [parent, _pack(tokens), 4 * beyond]
            ).fetchone():
                self._db.execute(
                    "UPDATE pages SET used = ? WHERE id = ?", [time.time_ns(), found[1]]
                )
                return self._contents(parent, _unpack(found[0]), found[1])
        return None

    def save_whole(self, parent: bytes, tokens: Tokens, data: Array) -> None:
        """As one page, however many the tokens. They stand in the table and in its index."""
        self.save(parent, [(tokens, 0)], data.nbytes + 8 * len(tokens), lambda _: data.ravel())

    def save(
        self,
        root: bytes,
        chain: Sequence[tuple[Tokens, int]],
        page_bytes: int,
        read: Callable[[int], Array],
    ) -> None:
        """`chain` is a sequence's tokens and pages. The pages that were used longest ago make room, last to first."""
        if not self._works:
            return
        row_bytes, now = page_bytes + page_bytes // 512 + _ROW_BYTES, time.time_ns()
        chain = chain[: self._max_bytes // row_bytes]
        parents = list(accumulate((tokens for tokens, _ in chain), page_key, initial=root))
        with self._transaction():
            touch = "UPDATE pages SET used = ? WHERE parent = ? AND tokens = ?"
            new = [
                depth
                for depth, (tokens, _) in enumerate(chain)
                if not self._db.execute(touch, [now, parents[depth], _pack(tokens)]).rowcount
            ]
            self._db.execute(_TRIM, [self._max_bytes - len(new) * row_bytes])
            self._db.commit()  # first, so that the journal need not hold what the new pages overwrite
            for depth in new:
                (tokens, page), parent = chain[depth], parents[depth]
                values = [parent, _pack(tokens), now, depth, row_bytes]
                added = self._db.execute(
                    "INSERT OR IGNORE INTO pages VALUES (NULL, ?, ?, ?, ?, ?)", values
                )
                if added.rowcount:
                    data = read(page).data
                    contents = [added.lastrowid, _checksum(parent, tokens, data), data]
                    self._db.execute("INSERT INTO contents VALUES (?, ?, ?)", contents)

    def _contents(self, parent: bytes, tokens: Tokens, row: int) -> tuple[Tokens, Array] | None:
        found = self._db.execute("SELECT crc, data FROM contents WHERE id = ?", [row]).fetchone()
        if (
            found
            and isinstance(found[1], bytes)
            and found[0] == _checksum(parent, tokens, found[1])
        ):
            return tokens, np.frombuffer(found[1], np.uint8)
        self._db.execute("DELETE FROM pages WHERE id = ?", [row])
        return None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except (sqlite3.Error, struct.error, TypeError) as error:
            self._works = False
            self._reporter.warn(
                f"The prompt cache {self._path} failed ({error}), so it is off until a restart. "
                "Free some disk space, or delete it."
            )


def _checksum(parent: bytes, tokens: Tokens, data: bytes | memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(page_key(parent, tokens)))


def _pack(tokens: Tokens) -> bytes:
    return struct.pack(f">{len(tokens)}I", *tokens)


def _unpack(packed: bytes) -> Tokens:
    return struct.unpack(f">{len(packed) // 4}I", packed)
