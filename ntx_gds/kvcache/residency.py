"""Decides where the prefix cache's pages are kept: in the pool, in pinned RAM, or not at all.

A page that no sequence holds is *idle*. The one that has been idle longest is the first to be
*spilled* to RAM, and when that is full, the one that was spilled first is dropped. A sequence
releases its nodes from the last to the first. The queues keep that order, so a node leaves the tree
only as a leaf.

A page of a window group that no resume point needs (see resume_points.py) is *expendable*. It stays
only while it costs nothing, is the first to make room, and is never spilled.

Copies are queued on the compute stream. That orders them with the passes and with each other, so a
page or a buffer can be used again at once.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.kvcache.pages import NO_PAGE, PagePool
from ntx_gds.kvcache.prefix_tree import CachedPage, PrefixNode
from ntx_gds.kvcache.spill_store import SpillStore
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.sizes import MIB

# Spilling delays the next pass, so a large prefix leaves over several passes.
_MAX_SPILL_BYTES_PER_PASS = 512 * MIB
# A compaction visits every page in use. So it waits until it can lower the top by this share of
# them, and by at least so many pages.
_MIN_COMPACTION_SHARE = 1 / 64
_MIN_COMPACTION_PAGES = 8


class IdlePolicy(NamedTuple):
    """Says how many idle pages stay in the pool while nothing needs their place.

    Attributes:
        free_pages: So many of the lowest pages cost no weights. None stands for all.
        kept_conversations: Where RAM has too little room, idle pages stay in the pool until both
            together have this many times the longest conversation.
        min_kept_pages: They also stay until both together have so many pages.
    """

    free_pages: int | None = None
    kept_conversations: float = 1.25
    min_kept_pages: int = 0


class PageResidency:
    """Counts the references to cached pages, and moves the idle ones out of the weights' way.

    RAM from `allocate_ram` holds up to `spill_pages` pages.
    """

    def __init__(
        self,
        pool: PagePool,
        storage: KVStorage,
        spill_pages: int,
        policy: IdlePolicy,
        allocate_ram: Callable[[int], Array],
    ) -> None:
        self._pool = pool
        self._storage = storage
        self._max_spilled = spill_pages
        self._free_pages = pool.num_pages if policy.free_pages is None else policy.free_pages
        self._kept_conversations = policy.kept_conversations
        self._max_spills_per_pass = max(_MAX_SPILL_BYTES_PER_PASS // storage.page_bytes, 1)
        self._min_kept_pages = policy.min_kept_pages
        # The one further buffer lets a page in RAM trade places with one in the pool.
        self._store = SpillStore(allocate_ram, storage.page_bytes, spill_pages + 1)
        self._num_spilled = 0
        # The queues have the oldest page first, and none that a sequence holds.
        self._idle: OrderedDict[CachedPage, None] = OrderedDict()
        self._expendable: OrderedDict[CachedPage, None] = OrderedDict()
        self._spilled: OrderedDict[CachedPage, None] = OrderedDict()

    @property
    def available_pages(self) -> int:
        """Counts the pages that are free, or that can be evicted."""
        return len(self._pool.free_pages) + len(self._idle) + len(self._expendable)

    def note_conversation(self, num_pages: int) -> None:
        """Notes that one sequence's text fills so many pages, of all groups together."""
        kept_pages = int(self._kept_conversations * num_pages)
        self._min_kept_pages = max(self._min_kept_pages, kept_pages)

    def hold(self, pages: Sequence[CachedPage]) -> None:
        """Takes a reference to each page, and brings the spilled ones back into the pool.

        There must be an available page for each that nobody holds yet.
        """
        # All are held first, so that making room for one cannot drop another.
        for cached in pages:
            self._add_reference(cached)
        self._load([cached for cached in pages if cached.spilled is not None])

    def hold_equal(self, cached: CachedPage, page: int) -> None:
        """Takes a reference to `cached`, in exchange for a private page with the same KV."""
        self._add_reference(cached)
        if page == NO_PAGE:  # The disk had no window pages for this node.
            self._load([cached] if cached.spilled is not None else [])
            return
        if cached.page == NO_PAGE:
            self._free_buffer(cached)
            cached.page = page
        else:
            self._pool.give_back(page)

    def release(self, cached: CachedPage) -> None:
        cached.ref_count -= 1
        if cached.ref_count or cached.page == NO_PAGE:
            return
        node = cached.node
        is_needed = node.num_keepers or cached is node.pages[0]
        queue = self._idle if is_needed else self._expendable
        queue[cached] = None

    def release_passed_nodes(self, nodes: Iterable[PrefixNode]) -> None:
        """Releases each node's page of group 0. Its kept window pages count as used just before."""
        for node in nodes:
            if node.num_keepers:
                self._mark_as_used(node.pages[1:])
            cached = node.pages[0]
            cached.ref_count -= 1
            if cached.ref_count == 0:
                self._idle[cached] = None

    def give_up(self, pages: Iterable[CachedPage]) -> None:
        """Notes that no resume point needs these window pages any longer."""
        for cached in pages:
            if cached in self._idle:
                del self._idle[cached]
                self._expendable[cached] = None
            elif cached in self._spilled:
                self._drop(cached)

    def read(self, cached: CachedPage) -> Array:
        """Returns a copy of the bytes of a page that is not lost. Blocks."""
        if cached.spilled is None:
            return self._storage.read(cached.page)
        self._storage.sync()
        return cached.spilled.copy()

    def ensure_free_pages(self, num_pages: int) -> None:
        """Evicts idle pages until `num_pages` are free. That many must be available.

        New pages take the place of idle ones sooner than that of weights.
        """
        for _ in range(num_pages):
            if not self._should_evict_for(num_pages):
                return
            self._evict_oldest()

    def evict_surplus(self) -> bool:
        """Evicts idle pages that cost weights. Returns False if it left some for the next pass."""
        while self._expendable and self._has_surplus():
            self._evict_oldest()
        for _ in range(self._max_spills_per_pass):
            if not self._has_surplus():
                return True
            self._evict_oldest()
        return False

    def is_worth_compacting(self) -> bool:
        top = self._pool.top
        gain = top - self._compacted_top()
        return gain >= max(_MIN_COMPACTION_PAGES, _MIN_COMPACTION_SHARE * top)

    def compact(self, held_pages: Iterable[int]) -> dict[int, int]:
        """Moves the highest pages into the lowest holes, and maps their old numbers to the new.

        The caller must renumber its `held_pages`. A page that is neither one of those nor idle
        belongs to someone else, and stays.
        """
        movable = set(held_pages)
        idle_by_page = {cached.page: cached for cached in (*self._idle, *self._expendable)}
        movable.update(idle_by_page)

        moves = {}
        compacted_top = self._compacted_top()
        while self._pool.top > compacted_top and self._pool.top - 1 in movable:
            source = self._pool.top - 1
            target = self._pool.take()
            self._storage.copy(source, target)
            self._pool.give_back(source)
            moves[source] = target
            if source in idle_by_page:
                idle_by_page[source].page = target
        return moves

    def clear(self) -> None:
        """Drops every page that no sequence holds."""
        # Spilled pages are older than idle ones, so children go before their parents.
        for queue in (self._expendable, self._spilled, self._idle):
            while queue:
                self._drop(next(iter(queue)))

    def _compacted_top(self) -> int:
        return max(self._pool.num_taken, self._free_pages)

    def _should_evict_for(self, num_new_pages: int) -> bool:
        return len(self._pool.free_pages) < num_new_pages or self._has_surplus(num_new_pages)

    def _has_surplus(self, num_new_pages: int = 0) -> bool:
        """Tells whether an idle page should leave the pool, though nothing needs its place."""
        if self._pool.num_taken + num_new_pages <= self._free_pages:
            return False
        if self._expendable:
            return True
        if not self._idle:
            return False
        if self._num_spilled < self._max_spilled:
            return True
        return len(self._idle) + self._num_spilled > self._min_kept_pages

    def _evict_oldest(self) -> None:
        """Frees a page of the pool. If RAM is full, the oldest page of all is dropped."""
        if self._expendable:
            self._drop(next(iter(self._expendable)))
            return
        cached = next(iter(self._idle))
        if self._num_spilled >= self._max_spilled:
            if not self._spilled:
                self._drop(cached)
                return
            self._drop(next(iter(self._spilled)))
            if cached.is_lost:  # It was a window page of the node that has just gone.
                return

        cached.spilled = self._store.take()
        self._storage.download(cached.page, cached.spilled)
        self._free_page(cached)
        del self._idle[cached]
        self._spilled[cached] = None
        self._num_spilled += 1

    def _load(self, spilled: list[CachedPage]) -> None:
        """Brings pages that a sequence holds back into the pool."""
        # Pages trade places one at a time, so that full RAM loses none.
        while spilled and self._should_evict_for(len(spilled)):
            self._num_spilled -= 1
            self._evict_oldest()
            self._upload(spilled.pop(), self._pool.take())

        self._num_spilled -= len(spilled)
        pages = [self._pool.take() for _ in spilled]
        while spilled:  # The highest page goes first, so that the weights give way only once.
            self._upload(spilled.pop(), pages.pop())

    def _upload(self, cached: CachedPage, page: int) -> None:
        assert cached.spilled is not None
        self._storage.upload(cached.spilled, page)
        self._store.give_back(cached.spilled)
        cached.spilled = None
        cached.page = page

    def _drop(self, cached: CachedPage) -> None:
        """Drops a page that nobody holds. A node goes with its page of group 0."""
        node = cached.node
        self._dequeue(cached)
        self._free_buffer(cached)
        self._free_page(cached)
        if cached is node.pages[0]:
            for window_page in node.pages[1:]:
                self._drop(window_page)
            node.detach()

    def _add_reference(self, cached: CachedPage) -> None:
        if cached.ref_count == 0:
            self._dequeue(cached)
        cached.ref_count += 1

    def _mark_as_used(self, pages: Iterable[CachedPage]) -> None:
        for cached in pages:
            if cached in self._idle:
                self._idle.move_to_end(cached)
            elif cached in self._spilled:
                self._spilled.move_to_end(cached)

    def _dequeue(self, cached: CachedPage) -> None:
        for queue in (self._idle, self._expendable, self._spilled):
            if cached in queue:
                del queue[cached]
                return

    def _free_page(self, cached: CachedPage) -> None:
        if cached.page != NO_PAGE:
            self._pool.give_back(cached.page)
            cached.page = NO_PAGE

    def _free_buffer(self, cached: CachedPage) -> None:
        if cached.spilled is not None:
            self._store.give_back(cached.spilled)
            cached.spilled = None
            self._num_spilled -= 1
