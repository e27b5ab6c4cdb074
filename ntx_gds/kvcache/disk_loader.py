"""The disk loader moves a waiting prompt's pages from the disk cache into the prefix cache.

The disk cache's thread reads them while the passes go on. A long prefix comes in several rounds,
which bounds the memory that it takes on the way.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.disk_search import Found, Search, StoredPage
from ntx_gds.kvcache.legacy_pages import LegacyPages
from ntx_gds.kvcache.page_file import PageFile
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.sizes import MIB

READ_BUFFER_BYTES = 512 * MIB


class _Pending(NamedTuple):
    search: Search
    result: Future[Found | None]


class DiskLoader:
    """Runs on the engine's thread, and never waits for the disk beyond a given deadline."""

    def __init__(
        self, prefix_cache: PrefixCache, disk_cache: DiskCache, legacy: LegacyPages | None = None
    ) -> None:
        self._prefix_cache = prefix_cache
        self._disk_cache = disk_cache
        self._legacy = legacy
        self._pending: dict[CachedSequence, _Pending] = {}
        self._buffer_owner: CachedSequence | None = None  # Only its search may hold pages.
        self._failed_a_check: set[CachedSequence] = set()  # These get no more legacy pages.

    def look_ahead(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Starts to find out whether the disk has anything for a prompt that is not next in line.

        The prompts for which it has nothing can then all start in one pass.
        """
        if sequence not in self._pending and self._is_usable:
            self._start_search(sequence, tokens, max_bytes=0)

    def load(self, sequence: CachedSequence, tokens: Sequence[int], deadline: float) -> bool:
        """Returns True once the prefix cache has all that the disk can add to the prompt's prefix.

        The prompt's pages must be available. `deadline` is on the clock of `time.monotonic`.
        """
        while self._is_usable and not self._is_in_memory(tokens):
            if sequence not in self._pending:
                self._take_buffer(sequence)
                self._start_search(sequence, tokens, READ_BUFFER_BYTES)
            search, result = self._pending[sequence]
            if not wait([result], max(deadline - time.monotonic(), 0)).done:
                return False

            found = result.result() or Found()
            needs_check = any(page.offsets_to_check for page in found.pages)
            if needs_check and self._prefix_cache.has_unwritten_pages:
                return False  # The check may attend to those pages, which the next pass writes.
            del self._pending[sequence]
            sequence.length_on_disk = found.length_on_disk
            # Pages may have left or joined the tree since the search began.
            num_matched = self._prefix_cache.match_length(tokens)
            num_in_tree = self._prefix_cache.length_in_tree(tokens)
            has_gap = num_matched < search.num_matched or num_in_tree < search.num_in_tree
            has_overlap = num_matched > search.num_matched and bool(found.pages)
            if has_gap or has_overlap:
                continue
            if not self._add_to_prefix_cache(search, found):
                self._failed_a_check.add(sequence)
            elif found.is_complete:
                break
        self.forget(sequence)
        return True

    def forget(self, sequence: CachedSequence) -> None:
        """Drops the sequence's search, if it has one."""
        pending = self._pending.pop(sequence, None)
        if pending:
            pending.result.cancel()
        self._failed_a_check.discard(sequence)
        if self._buffer_owner is sequence:
            self._buffer_owner = None

    @property
    def _is_usable(self) -> bool:
        return not (self._disk_cache.is_off or self._disk_cache.is_stalled)

    def _is_in_memory(self, tokens: Sequence[int]) -> bool:
        """Tells whether the prompt can start at its last token, so the disk has nothing to add."""
        last_position = len(tokens) - 1
        checkpoints = self._prefix_cache.checkpoints
        if checkpoints and last_position not in checkpoints.lengths(tokens):
            return False
        return self._prefix_cache.match_length(tokens) == last_position

    def _take_buffer(self, sequence: CachedSequence) -> None:
        if self._buffer_owner and self._buffer_owner is not sequence:
            self.forget(self._buffer_owner)
        self._buffer_owner = sequence

    def _start_search(
        self, sequence: CachedSequence, tokens: Sequence[int], max_bytes: int
    ) -> None:
        checkpoints = self._prefix_cache.checkpoints
        legacy = None if sequence in self._failed_a_check else self._legacy
        search = Search(
            disk_cache=self._disk_cache,
            model_key=self._prefix_cache.model_key,
            legacy_key=legacy.key if legacy else None,
            tokens=tuple(tokens[:-1]),
            num_matched=self._prefix_cache.match_length(tokens),
            num_in_tree=self._prefix_cache.length_in_tree(tokens),
            windows=self._prefix_cache.windows,
            checkpoint_lengths=checkpoints.lengths(tokens) if checkpoints else None,
            max_bytes=max_bytes,
        )
        self._pending[sequence] = _Pending(search, self._disk_cache.read(search.run))

    def _add_to_prefix_cache(self, search: Search, found: Found) -> bool:
        """Returns False if a legacy page has failed its check. No page after that is added."""
        if found.checkpoint and self._prefix_cache.checkpoints:
            self._prefix_cache.checkpoints.add(found.checkpoint.row.tokens, found.checkpoint.data)
        if not found.pages:
            return True

        prefix = search.tokens[: found.first_index * PAGE_SIZE]
        with self._prefix_cache.extending(prefix) as sequence:
            num_proven = 0
            while num_proven < len(found.pages):
                # The pool may have room for all the pages only as sliding windows move on.
                room = self._prefix_cache.available_pages // self._prefix_cache.num_groups
                assert room > 0
                pages = found.pages[num_proven : num_proven + room]
                num_added = self._add_pages(sequence, pages)
                num_proven += num_added
                if num_added < len(pages):
                    break
            self._retire_legacy_rows(sequence, found.pages, num_proven)
        return num_proven == len(found.pages)

    def _add_pages(self, sequence: CachedSequence, pages: Sequence[StoredPage]) -> int:
        """Adds the pages to the sequence's path, up to one that fails its check. Counts them."""
        for page in pages:
            self._prefix_cache.append_page(sequence, page.data)
        num_proven = len(pages)
        if self._legacy:
            num_proven = self._legacy.count_proven(sequence, pages)
        for page in pages[:num_proven]:
            is_legacy = bool(page.offsets_to_check)
            self._prefix_cache.keep_page(sequence, page.row.tokens, is_legacy=is_legacy)
        return num_proven

    def _retire_legacy_rows(
        self, sequence: CachedSequence, pages: Sequence[StoredPage], num_proven: int
    ) -> None:
        """Moves the proven pages to the model's own key, and deletes what follows a failed one.

        The failed page stays, as a sign that the pages which share tokens with it need more checks.
        """
        proven_rows = [page.row for page in pages[:num_proven] if page.offsets_to_check]
        for row in proven_rows:
            self._disk_cache.try_write(partial(PageFile.delete, row=row))
        if proven_rows:
            self._prefix_cache.save_to_disk(sequence)
        if num_proven < len(pages):
            failed_row = pages[num_proven].row
            self._disk_cache.try_write(partial(PageFile.delete_descendants, row=failed_row))
