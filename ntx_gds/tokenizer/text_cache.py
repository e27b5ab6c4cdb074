"""The text cache holds the token ids of recent texts, so that a turn encodes only what is new.

Every request of a conversation repeats the earlier messages. No token crosses a special token, so
the text between two of those has the same ids wherever it occurs.
"""

import sys
import threading
from collections import OrderedDict
from typing import NamedTuple

from ntx_gds.sizes import MIB

TokenIds = tuple[int, ...]

MAX_BYTES = 32 * MIB  # This holds about two million tokens of source code.
_ENTRY_OVERHEAD_BYTES = 256  # for an _Entry, and the dictionary's slot and links


class _Entry(NamedTuple):
    token_ids: TokenIds
    num_bytes: int


class TextCache:
    """Maps texts to their ids, and drops the least recently used. Threads may share it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # The oldest is first.
        self._lock = threading.Lock()

    def get(self, text: str) -> TokenIds | None:
        """Returns the ids of the text, or None if they are not cached."""
        with self._lock:
            entry = self._entries.get(text)
            if entry is None:
                return None
            self._entries.move_to_end(text)
            return entry.token_ids

    def put(self, text: str, token_ids: TokenIds) -> None:
        """Stores the ids of a text, unless they would take more than half of the cache."""
        # The tuple only points to its integers, which belong to the vocabulary.
        num_bytes = sys.getsizeof(text) + sys.getsizeof(token_ids) + _ENTRY_OVERHEAD_BYTES
        if num_bytes > self._max_bytes // 2:
            return
        with self._lock:
            if text in self._entries:
                return
            self._entries[text] = _Entry(token_ids, num_bytes)
            self._num_bytes += num_bytes
            while self._num_bytes > self._max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self._num_bytes -= oldest.num_bytes
