"""The prefix cache keeps KV pages for any later sequence that starts with the same tokens.

Cached pages are the nodes of a tree (prefix_tree.py). A running sequence holds the nodes on one
path from the root (prefix_path.py), and goes through these steps:
1. At its admission it acquires the path that matches its prompt (prefix_match.py). A match that
   ends within a page is copied into a private page.
2. Before each pass, it gets the pages for that pass's rows. A prompt's full pages join the tree at
   once, though they are not written yet, so the prompts of one pass compute a common prefix once.
3. After each pass, the private pages that it has filled join the tree, and it releases the pages
   that its sliding windows have passed. Few of those are kept (resume_points.py).
4. At its end, its last partial page joins the tree too, and it releases its path.

Pages that no sequence holds move to RAM (residency.py). A disk cache, if there is one, gets each
released path (disk_saver.py), and extends the tree before a prompt's admission (disk_loader.py). A
recurrent model can resume only at a checkpoint of its state (state_checkpoints.py).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.io.host_memory import host_array
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.disk_saver import DiskSaver
from ntx_gds.kvcache.pages import NO_PAGE, CachedSequence, PagePool, Tokens, max_window_pages
from ntx_gds.kvcache.prefix_match import PrefixMatch, RecentPaths, match_prefix
from ntx_gds.kvcache.prefix_path import PrefixPath
from ntx_gds.kvcache.prefix_tree import PrefixNode, tokens_of_page
from ntx_gds.kvcache.residency import IdlePolicy, PageResidency
from ntx_gds.kvcache.resume_points import Turn
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy, StateCheckpoints
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.sizes import ceil_div


class PrefixCache:
    """Gives sequences their KV pages, and reuses every page whose tokens it has seen.

    RAM from `allocate_ram` holds up to `spill_pages` idle pages.

    Call `acquire_prefix`, `catch_up` and `extend` in the order of the pass's rows, since each may
    share pages that earlier rows write. Until that pass has run, release no sequence.
    """

    def __init__(
        self,
        pool: PagePool,
        storage: KVStorage,
        spill_pages: int = 0,
        disk_cache: DiskCache | None = None,
        checkpoint_policy: CheckpointPolicy | None = None,
        *,
        idle_policy: IdlePolicy | None = None,
        allocate_ram: Callable[[int], Array] = host_array,
    ) -> None:
        self._pool = pool
        self._storage = storage
        self.num_groups = pool.num_groups  # A page of tokens takes so many pages from the pool.
        self.windows = pool.windows
        idle_policy = idle_policy or IdlePolicy()
        self._residency = PageResidency(pool, storage, spill_pages, idle_policy, allocate_ram)
        self.disk_cache = disk_cache
        self.model_key = storage.identity() if disk_cache else b""
        self.saver: DiskSaver | None = None
        if disk_cache:
            self.saver = DiskSaver(disk_cache, self.model_key, storage.layout, self._residency.read)
        self._recent_paths = RecentPaths()
        self._root = PrefixNode(tokens=(), parent=None, disk_key=self.model_key)
        self._paths: dict[CachedSequence, PrefixPath] = {}
        self._unwritten: list[PrefixNode] = []
        self._spoiled_states: set[CachedSequence] = set()  # A pass left these halfway.
        self.checkpoints: StateCheckpoints | None = None
        if storage.states:
            policy = checkpoint_policy or CheckpointPolicy()
            self.checkpoints = StateCheckpoints(storage.states, policy)

    @property
    def available_pages(self) -> int:
        """Counts the pages that are free, or that can be evicted."""
        return self._residency.available_pages

    @property
    def has_unwritten_pages(self) -> bool:
        return bool(self._unwritten)

    def pages_needed(self, sequence: CachedSequence, num_tokens: int) -> int:
        """Counts the available pages that the sequence would take to hold `num_tokens` in all."""
        return sequence.pages_needed(num_tokens) * self.num_groups

    def match_length(self, tokens: Sequence[int]) -> int:
        """Counts the leading tokens, short of the last, after which memory has the KV to go on."""
        return next(self._match(tokens, len(tokens) - 1).resumable_lengths())

    def length_in_tree(self, tokens: Sequence[int]) -> int:
        """Does as `match_length`, but counts tokens whose sliding windows are lost too."""
        return self._match(tokens, len(tokens) - 1).length

    def admission_cost(self, tokens: Sequence[int], max_start: int) -> tuple[int, int]:
        """Returns the most available pages that a new prompt holds at once, and its rows.

        It changes nothing. See `acquire_prefix` for `max_start`.
        """
        match = self._match(tokens, max_start)
        start = self._choose_start(match, tokens)
        num_rows = len(tokens) - start

        # An idle page counts as available, so only a page that others hold comes at no cost.
        total_pages = ceil_div(len(tokens), PAGE_SIZE)
        num_pages = total_pages - match.num_held(start // PAGE_SIZE)
        pass_rows = min(num_rows, self._pool.max_rows)
        window_pages = min(total_pages, max_window_pages(self.windows, pass_rows))
        return num_pages + len(self.windows) * window_pages, num_rows

    def acquire_prefix(
        self, sequence: CachedSequence, tokens: Sequence[int], max_start: int
    ) -> None:
        """Starts an empty sequence on its longest cached prefix, and sets its length to that.

        The cache has no logits, so `max_start` is the first position whose logits are needed. No
        token from there on is taken from the cache.
        """
        path = self._new_path(sequence)
        match = self._match(tokens, max_start)
        start = self._choose_start(match, tokens)
        if self.windows:
            num_matched = max(match.length, sequence.length_on_disk)
            path.turn = Turn(self.windows, start, num_matched, len(tokens))
        self._resume(path, match, start)
        if self.checkpoints:
            self._pool.give_state_slot(sequence)
            self.checkpoints.restore(sequence, tokens)
            self.checkpoints.request_snapshots(sequence, tokens, match.length)

    def catch_up(self, sequence: CachedSequence, tokens: Sequence[int], max_start: int) -> None:
        """Moves an unfinished prompt past the full pages that others have cached meanwhile."""
        path = self._paths[sequence]
        end = max_start // PAGE_SIZE * PAGE_SIZE
        if tokens_of_page(tokens, len(path.nodes), end) not in path.leaf.children:
            return
        match = match_prefix(self._root, tokens, end, self.windows, path.nodes)
        start = self._choose_start(match, tokens)
        if start > sequence.length and match.cost(start) <= self.available_pages:
            self._resume(path, match, start)
            if self.checkpoints:
                self.checkpoints.restore(sequence, tokens)

    def extend(self, sequence: CachedSequence, tokens: Sequence[int], end: int) -> None:
        """Gives the sequence the pages for a pass that computes its tokens up to position `end`.

        The pages must be available. The full ones join the tree at once, so that sequences whose
        rows follow in the same pass can share them.
        """
        self.reserve(sequence, end)
        path = self._paths[sequence]
        while path.num_tokens + PAGE_SIZE <= end:
            page_tokens = tokens_of_page(tokens, len(path.nodes), end)
            if page_tokens in path.leaf.children:
                return
            node = path.insert(page_tokens)
            node.writer = sequence
            self._unwritten.append(node)

    def reserve(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Gives the sequence the pages to hold `num_tokens` in all. They must be available."""
        num_pages = self.pages_needed(sequence, num_tokens)
        if num_pages:
            self.ensure_free_pages(num_pages)
            self._pool.resize(sequence, num_tokens)

    def ensure_free_pages(self, num_pages: int) -> None:
        """Evicts idle pages until `num_pages` are free. That many must be available."""
        self._residency.ensure_free_pages(num_pages)

    def give_back_memory(self) -> None:
        """Lowers the pool's top, for the weights. Call it before each pass's batch is built.

        It spills the idle pages that cost weights, and may then renumber any sequence's pages.
        """
        if not self._residency.evict_surplus() or not self._residency.is_worth_compacting():
            return
        paths = self._paths.values()
        moves = self._residency.compact(chain.from_iterable(path.pages() for path in paths))
        for path in paths:
            path.renumber(moves)

    def finish_pass(self) -> None:
        """Notes that a pass has written the pages and checkpoints of its prompts."""
        for node in self._unwritten:
            node.writer = None
        self._unwritten.clear()
        if self.checkpoints:
            for prefix in self.checkpoints.finish_pass():
                if self.saver:
                    self.saver.save_checkpoint(prefix, self.checkpoints.get)

    def writers_for(self, sequence: CachedSequence) -> set[CachedSequence]:
        """Returns the other sequences whose rows in this pass write pages of this one's."""
        writers = set()
        for node in reversed(self._paths[sequence].nodes):
            if node.writer is None:
                break
            writers.add(node.writer)
        return writers - {sequence}

    def abandon_rows(self, lengths_before: Mapping[CachedSequence, int]) -> None:
        """Takes back the rows of these sequences, which the pass has stopped halfway.

        Each goes back to the length at which its rows began, or to 0 if it relied on another's
        rows. No other sequence may rely on theirs. Release them next, and then call `finish_pass`.
        """
        for sequence, length in lengths_before.items():
            self._paths[sequence].roll_back(length)
        self._spoiled_states.update(lengths_before)
        for node in reversed(self._unwritten):
            if node.writer in lengths_before:
                node.detach()

    def cache_full_pages(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Moves the private pages that a pass has filled into the tree, and slides the windows."""
        path = self._paths[sequence]
        while path.num_tokens + PAGE_SIZE <= sequence.length:
            path.insert(tokens_of_page(tokens, len(path.nodes), sequence.length))
        path.slide_windows()
        path.share_draft_kv()

    def release(self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool) -> None:
        """Empties the sequence. Its KV stays cached until the memory is needed."""
        if self.checkpoints and sequence not in self._spoiled_states:
            self.checkpoints.save_at_release(sequence, tokens, preempted=preempted)
        self._spoiled_states.discard(sequence)
        self.cache_full_pages(sequence, tokens)
        path = self._paths[sequence]
        self._recent_paths.remember(tokens, path.nodes)
        partial_page = tokens_of_page(tokens, len(path.nodes), sequence.length)
        if partial_page:
            path.insert(partial_page)
        path.end_turn()
        self.save_to_disk(sequence)
        self._paths.pop(sequence).release()

    def clear(self) -> None:
        """Drops every checkpoint, and every page that no sequence uses."""
        self._residency.clear()
        if self.checkpoints:
            self.checkpoints.clear()

    def save_to_disk(self, sequence: CachedSequence) -> None:
        """Has the disk cache, if there is one, save the sequence's path. It does not wait."""
        if self.saver:
            self.saver.save_path(self._paths[sequence].nodes)

    @contextmanager
    def extending(self, prefix: Tokens) -> Iterator[CachedSequence]:
        """Yields a sequence on a cached prefix of whole pages, through which pages join the tree.

        `append_page` gives it private pages, and `keep_page` moves the first of those into the
        tree. The others are freed at the end.
        """
        path = self._new_path(CachedSequence())
        path.jump(self._match(prefix, len(prefix)).nodes)
        yield path.sequence
        self._paths.pop(path.sequence).release()

    def append_page(self, sequence: CachedSequence, data: Array) -> None:
        """Gives each group one more page, from the disk's bytes. They must be available. Blocks.

        If the bytes are only those of group 0, the window groups get NO_PAGE.
        """
        parts = self._storage.layout.split(data)
        self.ensure_free_pages(len(parts))
        tables = self._pool.page_tables(sequence)
        for table, part in zip(tables, parts, strict=False):
            table.append(self._pool.take())
            self._storage.write(part, table[-1])
        for table in tables[len(parts) :]:
            table.append(NO_PAGE)

    def keep_page(self, sequence: CachedSequence, tokens: Tokens, *, is_legacy: bool) -> None:
        """Moves the sequence's first private page into the tree. A legacy page is not saved yet."""
        path = self._paths[sequence]
        is_whole = all(table[len(path.nodes)] != NO_PAGE for table in sequence.window_pages)
        node = path.insert(tokens)
        node.is_saved = not is_legacy
        node.has_saved_windows = is_whole and not is_legacy
        # A legacy page is to be saved again whole, and a checkpoint may need any of the windows.
        if is_whole and (is_legacy or self.checkpoints):
            node.num_keepers += 1
        path.slide_windows()

    def _new_path(self, sequence: CachedSequence) -> PrefixPath:
        path = PrefixPath(sequence, self._root, self._pool, self._residency)
        self._paths[sequence] = path
        return path

    def _match(self, tokens: Sequence[int], end: int) -> PrefixMatch:
        known = self._recent_paths.known_nodes(tokens, end)
        return match_prefix(self._root, tokens, end, self.windows, known)

    def _choose_start(self, match: PrefixMatch, tokens: Sequence[int]) -> int:
        """Returns the furthest position within the match at which a prefill can start."""
        starts: Iterable[int] = match.resumable_lengths()
        if self.checkpoints:
            starts = filter(match.has_pages_for, self.checkpoints.lengths(tokens[: match.length]))

        for start in starts:
            if start % PAGE_SIZE == 0:
                return start
            # A start within a page needs a private copy of that page.
            is_written = match.nodes[start // PAGE_SIZE].writer is None
            if is_written and match.cost(start) + self.num_groups <= self.available_pages:
                return start
        return 0

    def _resume(self, path: PrefixPath, match: PrefixMatch, start: int) -> None:
        """Moves a sequence on to position `start` of the match."""
        sequence = path.sequence
        num_full_pages = start // PAGE_SIZE
        partial_pages = match.nodes[num_full_pages].pages if start % PAGE_SIZE else []
        path.jump(match.nodes[len(path.nodes) : num_full_pages], also_hold=partial_pages)
        if partial_pages:
            self.reserve(sequence, start)
            sequence.length = start
            for cached, table in zip(partial_pages, self._pool.page_tables(sequence), strict=True):
                self._storage.copy(cached.page, table[-1])
            for cached in reversed(partial_pages):
                self._residency.release(cached)
        path.share_draft_kv()
