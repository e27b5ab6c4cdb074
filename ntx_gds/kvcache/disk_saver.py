"""The disk saver hands KV pages and checkpoints to the disk cache's writer. It never waits for it.

What the write buffer has no room for stays where it is, in the prefix cache, until a later `pump`.
If it is dropped from there first, it is not saved.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.kvcache.page_file import NewPage, PageFile, row_bytes
from ntx_gds.kvcache.pages import Tokens
from ntx_gds.kvcache.prefix_tree import CachedPage, PrefixNode

_MAX_JOBS = 1024  # Beyond this, the oldest job is dropped.
_TOUCH_BYTES_PER_PAGE = 1024  # This bounds the memory of a page's tokens, as Python's integers.

# Each step of a job queues one write, and yields the bytes of the write buffer that it has taken.
_Job = Iterator[int]


class _Touch(NamedTuple):
    """Waits to learn whether the file has lost any page that was thought to be in it."""

    missing_depths: Future[list[int] | None]
    thought_saved: dict[int, PrefixNode]  # These are keyed by their depth.
    used_ns: int


def checkpoint_key(model_key: bytes) -> bytes:
    """Returns the parent key under which all of a model's checkpoints are filed."""
    return model_key + b"states"


class DiskSaver:
    """Runs on the engine's thread. `read_page` returns the bytes of a page that is not lost.

    A node's sliding-window pages are saved only if a resume point needs them.
    """

    def __init__(
        self,
        disk_cache: DiskCache,
        model_key: bytes,
        layout: KVLayout,
        read_page: Callable[[CachedPage], Array],
    ) -> None:
        self._disk_cache = disk_cache
        self._model_key = model_key
        self._layout = layout
        self._read_page = read_page
        self._jobs: deque[_Job] = deque(maxlen=_MAX_JOBS)
        self._touches: deque[_Touch] = deque()

    @property
    def has_work(self) -> bool:
        """Tells whether a later `pump` may have something to do."""
        return bool(self._jobs or self._touches)

    def save_path(self, path: Sequence[PrefixNode]) -> None:
        """Saves the pages of one sequence, from its first, as far as the size limit allows."""
        self._jobs.append(self._touch_and_write(path[: self._num_fitting(path)], time.time_ns()))
        self.pump()

    def save_checkpoint(self, tokens: Tokens, get_state: Callable[[Tokens], Array | None]) -> None:
        """Saves the recurrent state that follows `tokens`, if `get_state` still has it by then."""
        self._jobs.append(self._write_checkpoint(tokens, get_state, time.time_ns()))
        self.pump()

    def pump(self) -> None:
        """Copies as much to the write buffer as fits. Call it only between passes."""
        if self._disk_cache.is_off:
            self._jobs.clear()
            self._touches.clear()
        while self._touches and self._touches[0].missing_depths.done():
            self._rewrite_missing(self._touches.popleft())

        free_bytes = self._disk_cache.free_buffer_bytes
        while self._jobs and free_bytes > 0:
            nbytes = next(self._jobs[0], None)
            if nbytes is None:
                self._jobs.popleft()
            else:
                free_bytes -= nbytes

    def flush(self) -> None:
        """Hands over everything that is left, for a shutdown. Blocks."""
        while self.has_work:
            self._disk_cache.drain_for_exit()
            self.pump()

    def _num_fitting(self, path: Sequence[PrefixNode]) -> int:
        """Counts the leading nodes that the file has room for."""
        whole_bytes = row_bytes(PAGE_SIZE, self._layout.stored_page_bytes)
        context_bytes = row_bytes(PAGE_SIZE, self._layout.stored_context_bytes)
        free_bytes = self._disk_cache.max_bytes
        if len(path) * whole_bytes <= free_bytes:
            return len(path)
        for count, node in enumerate(path):
            is_whole = node.num_keepers or node.has_saved_windows
            free_bytes -= whole_bytes if is_whole else context_bytes
            if free_bytes < 0:
                return count
        return len(path)

    def _touch_and_write(self, path: Sequence[PrefixNode], used_ns: int) -> _Job:
        """Touches the path first, so that its new pages do not evict its old ones."""
        pages = [node.tokens for node in path]
        nbytes = _TOUCH_BYTES_PER_PAGE * (len(pages) + 1)
        touch = partial(PageFile.touch, root_key=self._model_key, pages=pages, used_ns=used_ns)
        missing_depths = self._disk_cache.write(touch, nbytes)
        nodes = dict(enumerate(path))
        thought_saved = {depth: node for depth, node in nodes.items() if node.is_saved}
        if thought_saved:
            self._touches.append(_Touch(missing_depths, thought_saved, used_ns))
        yield nbytes
        yield from self._write_pages(nodes, used_ns)

    def _rewrite_missing(self, touch: _Touch) -> None:
        lost_nodes = {}
        for depth in touch.missing_depths.result() or ():
            node = touch.thought_saved.get(depth)
            if node:
                node.is_saved = False
                node.has_saved_windows = False
                lost_nodes[depth] = node
        if lost_nodes:
            self._jobs.append(self._write_pages(lost_nodes, touch.used_ns))

    def _write_pages(self, nodes_by_depth: dict[int, PrefixNode], used_ns: int) -> _Job:
        for depth, node in nodes_by_depth.items():
            if not node.pages:  # It has left the tree, and so have all that follow it.
                return
            adds_windows = node.num_keepers and not node.has_saved_windows and node.has_windows
            if node.is_saved and not adds_windows:
                continue
            pages = node.pages if adds_windows else node.pages[:1]
            data = self._layout.join([self._read_page(cached) for cached in pages])
            lacks_windows = len(pages) < len(node.pages)
            node.is_saved = True
            node.has_saved_windows = not lacks_windows
            assert node.parent
            key = node.parent.disk_key
            yield self._write(NewPage(key, node.tokens, depth, used_ns, data, lacks_windows))

    def _write_checkpoint(
        self, tokens: Tokens, get_state: Callable[[Tokens], Array | None], used_ns: int
    ) -> _Job:
        state = get_state(tokens)
        if state is None or row_bytes(len(tokens), state.nbytes) > self._disk_cache.max_bytes:
            return
        yield self._write(NewPage(checkpoint_key(self._model_key), tokens, 0, used_ns, state))

    def _write(self, page: NewPage) -> int:
        nbytes = row_bytes(len(page.tokens), page.data.nbytes)
        insert = partial(PageFile.insert, page=page, max_bytes=self._disk_cache.max_bytes)
        self._disk_cache.write(insert, nbytes)
        return nbytes
