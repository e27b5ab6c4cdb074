"""The page file is the SQLite file of --prompt-cache. Every call here blocks on the disk.

A row of `pages` is found by its tokens and its parent's key, which is a hash of all the tokens
before them. Its bytes are in `contents`, with a checksum. A checkpoint of a recurrent state is
stored as one page, however many tokens led to it. Every statement goes by an index, so its cost
does not depend on how many pages the file holds.

A page may lack its sliding-window layers. Its checksum then has all bits flipped, and so is
negative. A release that knows only whole pages takes it for damaged, and computes it again.
"""

import hashlib
import sqlite3
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.kvcache.pages import Tokens, common_prefix_length
from ntx_gds.sizes import KIB, MIB

# This is the file's `user_version`. Release 0.1.0 left it at 0, which stands for format 1.
FORMAT_VERSION = 2
# The write-ahead log is emptied at this size, and one transaction evicts about this much at most.
MAX_LOG_BYTES = 64 * MIB

_TOKEN_BYTES = 4
# SQLite may add this much to each row, and one more byte for so many bytes of its data.
_ROW_OVERHEAD_BYTES = 5 * KIB
_BYTES_PER_OVERHEAD_BYTE = 512

# These statements bring an empty file, or one of format 1, to format 2. They rewrite no page.
# `used` is the time of the last use in nanoseconds, and `depth` is the page's index in its
# sequence. `bytes` is what the row counts against the size limit, and `usage` has the sum of that.
_MIGRATION = (
    """CREATE TABLE IF NOT EXISTS pages (
        id INTEGER PRIMARY KEY, parent BLOB, tokens BLOB, used INTEGER, depth INTEGER,
        bytes INTEGER, UNIQUE (parent, tokens)
    )""",
    """CREATE TABLE IF NOT EXISTS contents (
        id INTEGER PRIMARY KEY REFERENCES pages ON DELETE CASCADE, crc INTEGER, data BLOB
    )""",
    "CREATE INDEX eviction_order ON pages (used, depth DESC)",
    "CREATE TABLE usage AS SELECT coalesce(sum(bytes), 0) AS bytes FROM pages",
    """CREATE TRIGGER page_added AFTER INSERT ON pages
        BEGIN UPDATE usage SET bytes = bytes + new.bytes; END""",
    """CREATE TRIGGER page_deleted AFTER DELETE ON pages
        BEGIN UPDATE usage SET bytes = bytes - old.bytes; END""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

_SELECT_CHILDREN = "SELECT id, tokens, used FROM pages WHERE parent = ?"
_SELECT_BEFORE = f"{_SELECT_CHILDREN} AND tokens < ? ORDER BY tokens DESC LIMIT 1"
_SELECT_EQUAL = f"{_SELECT_CHILDREN} AND tokens = ?"
_SELECT_AFTER = f"{_SELECT_CHILDREN} AND tokens > ? ORDER BY tokens LIMIT 1"
# The least recently used sequences come first, each from its last page to its first.
_SELECT_IN_EVICTION_ORDER = "SELECT id, bytes FROM pages ORDER BY used, depth DESC"


class FileLocked(Exception):
    """Another program holds a lock on the file, so the call may succeed later."""


class FileUnusable(Exception):
    """The file is damaged, or its format is unknown."""


class Row(NamedTuple):
    """Describes a page in the file, without its bytes."""

    id: int
    parent_key: bytes
    tokens: Tokens
    used_ns: int


class NewPage(NamedTuple):
    """Holds a page or a checkpoint that is to be written."""

    parent_key: bytes
    tokens: Tokens
    depth: int
    used_ns: int
    data: Array
    lacks_windows: bool = False


def page_key(parent_key: bytes, tokens: Tokens) -> bytes:
    """Returns the key under which a page's children are filed.

    The first page's parent key is the model's identity, so no other model finds these pages.
    """
    return hashlib.sha256(parent_key + _pack(tokens)).digest()


def row_bytes(num_tokens: int, data_bytes: int) -> int:
    """Returns an upper bound on the room that a page takes in the file."""
    payload_bytes = data_bytes + 2 * _TOKEN_BYTES * num_tokens  # An index has the tokens too.
    return payload_bytes + payload_bytes // _BYTES_PER_OVERHEAD_BYTE + _ROW_OVERHEAD_BYTES


@contextmanager
def classified_errors() -> Iterator[None]:
    """Raises FileLocked or FileUnusable in place of the errors that mean so."""
    try:
        yield
    except (struct.error, TypeError, ValueError, OverflowError) as error:
        raise FileUnusable("it holds a damaged value") from error
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        if primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
            raise FileLocked from error
        if primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise FileUnusable(str(error)) from error
        raise


class PageFile:
    """Is one connection to the file. Only the thread that made it may use it."""

    def __init__(self, path: Path, lock_timeout_s: float) -> None:
        self._log_path = Path(f"{path}-wal")
        # With `mode=rw`, a file that was deleted is not made again with wider permissions.
        uri = f"{path.as_uri()}?mode=rw"
        self._db = sqlite3.connect(uri, lock_timeout_s, isolation_level=None, uri=True)
        self._is_ready_to_write = False

    def close(self) -> None:
        self._db.close()

    # These methods only read. They work on both formats, so they need not wait for a migration.

    def has_tables(self) -> bool:
        """Tells whether the other reading methods may be called."""
        self._version()
        return bool(self._one("SELECT 1 FROM sqlite_master WHERE name = 'contents'"))

    def best_match(self, parent_key: bytes, tokens: Tokens) -> tuple[Row | None, int]:
        """Finds the page that shares the most leading tokens with `tokens`, and how many."""
        equal_row = self._row(_SELECT_EQUAL, parent_key, tokens)
        if equal_row:
            return equal_row, len(tokens)
        return self.best_other_match(parent_key, tokens)

    def best_other_match(self, parent_key: bytes, tokens: Tokens) -> tuple[Row | None, int]:
        """Does as `best_match`, but passes over the page that has exactly these tokens."""
        best_row = None
        best_length = 0
        # In sorted order, the best match is one of the two neighbours.
        for statement in (_SELECT_BEFORE, _SELECT_AFTER):
            row = self._row(statement, parent_key, tokens)
            length = common_prefix_length(row.tokens, tokens) if row else 0
            if length > best_length:
                best_row = row
                best_length = length
        return best_row, best_length

    def longest_prefix(self, parent_key: bytes, tokens: Tokens, longer_than: int) -> Row | None:
        """Finds the row whose tokens are the longest prefix of `tokens`."""
        while len(tokens) > longer_than:
            row = self._row(_SELECT_EQUAL, parent_key, tokens)
            if row:
                return row
            # Any shorter prefix sorts no later than this row, so it is a prefix of this row too.
            row = self._row(_SELECT_BEFORE, parent_key, tokens)
            length = common_prefix_length(row.tokens, tokens) if row else 0
            tokens = tokens[: min(length, len(tokens) - 1)]
        return None

    def read(self, row: Row) -> Array | None:
        """Returns a page's bytes, or None if they are damaged or gone."""
        contents = self._one("SELECT crc, data FROM contents WHERE id = ?", row.id)
        if contents is None:
            return None
        checksum, data = contents
        if not isinstance(data, bytes):
            return None
        expected = _checksum(row.parent_key, row.tokens, data)
        return np.frombuffer(data, np.uint8) if checksum in (expected, ~expected) else None

    def lacks_windows(self, row: Row) -> bool:
        return bool(self._one("SELECT 1 FROM contents WHERE id = ? AND crc < 0", row.id))

    # These methods write. Each needs `prepare_to_write` first, and may be repeated after a failure.

    def prepare_to_write(self) -> None:
        """Migrates the file if need be, and keeps its write-ahead log within bounds."""
        if not self._is_ready_to_write:
            self._migrate()
            self._is_ready_to_write = True
        is_log_full = self._log_path.exists() and self._log_path.stat().st_size > MAX_LOG_BYTES
        if is_log_full and not self.empty_log():
            raise FileLocked

    def empty_log(self) -> bool:
        """Moves the write-ahead log into the file. Returns False if a reader prevents that."""
        is_blocked, _, _ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not is_blocked

    def touch(self, root_key: bytes, pages: Sequence[Tokens], used_ns: int) -> list[int]:
        """Marks the pages of one sequence as used. Returns the depths of those that are missing."""
        statement = "UPDATE pages SET used = max(used, ?) WHERE parent = ? AND tokens = ?"
        missing_depths = []
        parent_key = root_key
        with self._transaction():
            for depth, tokens in enumerate(pages):
                if not self._db.execute(statement, [used_ns, parent_key, _pack(tokens)]).rowcount:
                    missing_depths.append(depth)
                parent_key = page_key(parent_key, tokens)
        return missing_depths

    def insert(self, page: NewPage, max_bytes: int) -> None:
        """Writes a page, unless the file has as much of it. It evicts others beyond `max_bytes`."""
        nbytes = row_bytes(len(page.tokens), page.data.nbytes)
        data = page.data.ravel().data
        checksum = _checksum(page.parent_key, page.tokens, data)
        if page.lacks_windows:
            checksum = ~checksum
        with self._transaction():
            old_row = self._row(_SELECT_EQUAL, page.parent_key, page.tokens)
            if old_row:
                if page.lacks_windows or not self.lacks_windows(old_row):
                    return
                self.delete(old_row)
            self._evict(self._used_bytes() + nbytes - max_bytes)
            row = [page.parent_key, _pack(page.tokens), page.used_ns, page.depth, nbytes]
            inserted = self._db.execute("INSERT INTO pages VALUES (NULL, ?, ?, ?, ?, ?)", row)
            contents = [inserted.lastrowid, checksum, data]
            self._db.execute("INSERT OR REPLACE INTO contents VALUES (?, ?, ?)", contents)

    def shrink_to(self, max_bytes: int) -> None:
        """Evicts pages until the rest take at most `max_bytes`."""
        while self._used_bytes() > max_bytes:
            self.prepare_to_write()
            with self._transaction():
                self._evict(min(self._used_bytes() - max_bytes, MAX_LOG_BYTES))

    def delete(self, row: Row) -> None:
        # An id may have gone to another page by now, so this goes by the key.
        statement = "DELETE FROM pages WHERE parent = ? AND tokens = ?"
        self._db.execute(statement, [row.parent_key, _pack(row.tokens)])

    def delete_descendants(self, row: Row) -> None:
        """Deletes every page that follows this one. Children go before their parents."""
        descendants = self._children(row)
        for descendant in descendants:  # The list grows as it is walked.
            descendants.extend(self._children(descendant))
        for descendant in reversed(descendants):
            self.prepare_to_write()
            self.delete(descendant)

    def _migrate(self) -> None:
        """Changes the format in one transaction, so an interruption leaves the old one whole."""
        is_current = self._version() == FORMAT_VERSION
        if not is_current:
            self._db.execute("PRAGMA auto_vacuum = FULL")  # It must precede the first write.
        # With a write-ahead log, readers and the writer do not wait for each other.
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("PRAGMA wal_autocheckpoint = 0")  # It would sync for each large page.
        self._db.execute("PRAGMA foreign_keys = ON")
        if is_current:
            return
        with self._transaction():
            if self._version() < FORMAT_VERSION:  # Otherwise another program has just done it.
                for statement in _MIGRATION:
                    self._db.execute(statement)

    def _version(self) -> int:
        version: int = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise FileUnusable(f"a later release has changed it to format {version}")
        return version

    def _used_bytes(self) -> int:
        used_bytes: int = self._db.execute("SELECT bytes FROM usage").fetchone()[0]
        return used_bytes

    def _evict(self, nbytes: int) -> None:
        """Deletes the least recently used pages, until they add up to `nbytes`."""
        victims = []
        with closing(self._db.execute(_SELECT_IN_EVICTION_ORDER)) as rows:
            for row_id, victim_bytes in rows:
                if nbytes <= 0:
                    break
                victims.append([row_id])
                nbytes -= victim_bytes
        if nbytes > 0:
            raise FileUnusable("its pages do not add up to its size")
        self._db.executemany("DELETE FROM pages WHERE id = ?", victims)

    def _children(self, row: Row) -> list[Row]:
        key = page_key(row.parent_key, row.tokens)
        rows = self._db.execute(_SELECT_CHILDREN, [key])
        return [Row(row_id, key, _unpack(tokens), used) for row_id, tokens, used in rows]

    def _row(self, statement: str, parent_key: bytes, tokens: Tokens) -> Row | None:
        found = self._db.execute(statement, [parent_key, _pack(tokens)]).fetchone()
        if found is None:
            return None
        row_id, packed_tokens, used_ns = found
        return Row(row_id, parent_key, _unpack(packed_tokens), used_ns)

    def _one(self, statement: str, *parameters: object) -> tuple[object, ...] | None:
        found: tuple[object, ...] | None = self._db.execute(statement, parameters).fetchone()
        return found

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Takes the write lock. It commits at the end of the block, or rolls back on an error."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield


def _checksum(parent_key: bytes, tokens: Tokens, data: bytes | memoryview) -> int:
    key_checksum = zlib.crc32(page_key(parent_key, tokens))
    return zlib.crc32(data, key_checksum)


def _pack(tokens: Tokens) -> bytes:
    """Packs the tokens big-endian, so that the bytes sort as the tokens do."""
    return struct.pack(f">{len(tokens)}I", *tokens)


def _unpack(packed: bytes) -> Tokens:
    return struct.unpack(f">{len(packed) // _TOKEN_BYTES}I", packed)
