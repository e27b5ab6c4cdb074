"""The prefix cache keeps KV pages for any later sequence that starts with the same tokens.

Cached pages are the nodes of a tree (see prefix_tree.py). A running sequence holds a reference to
each node on one *path* from the root. Those are its first pages, which it only reads and may share
with others. Its remaining pages are private.

A sequence goes through these steps:
1. At its admission it acquires the path that matches its prompt. A match that ends within a page
   is copied into a private page. The prompt's other full pages join the tree at once, though they
   are not written yet, so that the prompts of one pass compute a common prefix only once.
2. After each pass, the private pages that it has filled join the tree.
3. At its end, its last partial page joins the tree too, and it releases its path.

A node with a `ref_count` of 0 is *idle*. When pages run short, the node that has been idle longest
is spilled to RAM, and when that is full, the node that was spilled first is dropped. A path is
released from its leaf to the root, so both queues hold children before their parents, and only a
leaf is ever dropped.

A disk cache, if there is one, gets each released path, and is searched wherever the tree's match
ends. A recurrent model can resume only at a checkpoint of its state (see state_checkpoints.py).
"""

from collections import OrderedDict
from collections.abc import Sequence

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache, PageToSave, page_key
from ntx_gds.kvcache.pages import CachedSequence, PagePool, Tokens, common_prefix_length
from ntx_gds.kvcache.prefix_tree import NO_PAGE, PrefixNode
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy, StateCheckpoints
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.sizes import ceil_div


class PrefixCache:
    """Gives sequences their KV pages, and reuses every page whose tokens it has seen.

    RAM holds up to `spill_pages` pages that were evicted from the KV cache.
    """

    def __init__(
        self,
        pool: PagePool,
        storage: KVStorage,
        spill_pages: int = 0,
        disk_cache: DiskCache | None = None,
        checkpoint_policy: CheckpointPolicy | None = None,
    ) -> None:
        self._pool = pool
        self._storage = storage
        self._max_spilled = spill_pages
        self._disk_cache = disk_cache
        model_key = storage.identity() if disk_cache else b""
        self._root = PrefixNode(tokens=(), parent=None, disk_key=model_key)
        self._paths: dict[CachedSequence, list[PrefixNode]] = {}
        # Both queues have the oldest node first.
        self._idle: OrderedDict[PrefixNode, None] = OrderedDict()
        self._spilled: OrderedDict[PrefixNode, Array] = OrderedDict()
        self._unwritten: list[PrefixNode] = []
        self._checkpoints: StateCheckpoints | None = None
        if storage.states:
            policy = checkpoint_policy or CheckpointPolicy()
            self._checkpoints = StateCheckpoints(storage.states, policy, disk_cache, model_key)

    @property
    def available_pages(self) -> int:
        """Counts the pages that are free, or that can be evicted."""
        return len(self._pool.free_pages) + len(self._idle)

    def admission_cost(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Returns upper bounds on the available pages and the rows that a new prompt would take.

        It changes nothing, and counts only on full pages that are in the KV cache.
        """
        path = self._peek_full_pages(tokens)
        start = len(path) * PAGE_SIZE
        if self._checkpoints:
            checkpoint_lengths = self._checkpoints.lengths(tokens[:start])
            start = 0
            for length in checkpoint_lengths:
                if length % PAGE_SIZE == 0 or self._can_copy(path[length // PAGE_SIZE]):
                    start = length
                    break

        # An idle page counts as available, so only a page that others hold comes at no cost.
        num_pages = ceil_div(len(tokens), PAGE_SIZE)
        for node in path[: start // PAGE_SIZE]:
            if node.ref_count == 0:
                break
            num_pages -= 1
        return num_pages, len(tokens) - start

    def start_sequence(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Starts an empty sequence on its longest cached prefix, and gives it pages for the rest.

        The last token is never taken from the cache, because its logits are needed. Later
        sequences may share the new pages at once, if their rows follow in the same pass.
        """
        path, num_matched = self._acquire_matching_path(tokens)
        start = self._choose_start(path, tokens, num_matched)
        partial_node = path.pop() if start % PAGE_SIZE else None
        self._paths[sequence] = path
        sequence.pages = [node.page for node in path]
        sequence.length = start
        if partial_node:
            self.reserve(sequence, start)
            self._storage.copy(partial_node.page, sequence.pages[-1])
            self._release(partial_node)

        self.reserve(sequence, len(tokens))
        if self._checkpoints:
            self._checkpoints.restore(sequence, tokens)
            self._checkpoints.request_snapshots(sequence, tokens, num_matched)
        self._insert_unwritten_pages(sequence, tokens)

    def reserve(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Gives the sequence the pages to hold `num_tokens` in all. They must be available."""
        num_pages = sequence.pages_needed(num_tokens)
        if num_pages:
            self.ensure_free_pages(num_pages)
            self._pool.resize(sequence, num_tokens)

    def finish_pass(self) -> None:
        """Notes that a pass has written the pages and checkpoints of the prompts it admitted."""
        while self._unwritten:
            node = self._unwritten.pop()
            node.is_written = True
        if self._checkpoints:
            self._checkpoints.finish_pass()

    def cache_full_pages(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Moves the private pages that the sequence has filled into the tree."""
        path = self._paths[sequence]
        while (len(path) + 1) * PAGE_SIZE <= sequence.length:
            page_tokens = _tokens_of_page(tokens, len(path), end=sequence.length)
            self._insert_next_page(sequence, page_tokens)

    def release(self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool) -> None:
        """Empties the sequence. Its KV stays cached until the pages are needed."""
        if self._checkpoints:
            self._checkpoints.save_at_release(sequence, tokens, preempted=preempted)
        self.cache_full_pages(sequence, tokens)
        path = self._paths[sequence]
        partial_page = _tokens_of_page(tokens, len(path), end=sequence.length)
        if partial_page:
            self._insert_next_page(sequence, partial_page)
        del self._paths[sequence]

        if self._disk_cache:
            pages = [PageToSave(node.tokens, node.page) for node in path]
            self._disk_cache.save_pages(
                self._root.disk_key, pages, self._storage.page_bytes, self._storage.read
            )
        for node in reversed(path):
            self._release(node)
        del sequence.pages[: len(path)]  # These belong to the tree, and the pool frees the rest.
        self._pool.truncate(sequence, 0)

    def ensure_free_pages(self, num_pages: int) -> None:
        """Evicts idle pages until `num_pages` are free. That many must be available."""
        while len(self._pool.free_pages) < num_pages:
            node, _ = self._idle.popitem(last=False)
            if self._max_spilled:
                self._spill(node)
            else:
                node.detach()
            self._pool.free_pages.append(node.page)
            node.page = NO_PAGE

    def clear(self) -> None:
        """Drops every checkpoint, and every page that no sequence uses."""
        # Spilled nodes are older than idle ones, so children go before their parents.
        for node in self._spilled:
            node.detach()
        for node in self._idle:
            node.detach()
            self._pool.free_pages.append(node.page)
        self._spilled.clear()
        self._idle.clear()
        if self._checkpoints:
            self._checkpoints.clear()

    def _peek_full_pages(self, tokens: Sequence[int]) -> list[PrefixNode]:
        """Returns the path of full, unspilled pages that match, short of the last token."""
        path: list[PrefixNode] = []
        node = self._root
        while True:
            page_tokens = _tokens_of_page(tokens, len(path), end=len(tokens) - 1)
            child = node.children.get(page_tokens)
            if child is None or len(child.tokens) < PAGE_SIZE or child.page == NO_PAGE:
                return path
            path.append(child)
            node = child

    def _acquire_matching_path(self, tokens: Sequence[int]) -> tuple[list[PrefixNode], int]:
        """Acquires the path that matches, short of the last token. Also counts matched tokens.

        The path's last node may match only in part.
        """
        path: list[PrefixNode] = []
        num_matched = 0
        while num_matched == len(path) * PAGE_SIZE:
            page_tokens = _tokens_of_page(tokens, len(path), end=len(tokens) - 1)
            node, length = self._acquire_best_child(self._leaf(path), page_tokens)
            if node is None:
                break
            path.append(node)
            num_matched += length
        return path, num_matched

    def _acquire_best_child(
        self, parent: PrefixNode, tokens: Tokens
    ) -> tuple[PrefixNode | None, int]:
        """Acquires the best match for one page, and loads it if it is in RAM or on disk.

        Also returns how many tokens match.
        """
        node, length = parent.best_match(tokens)
        if self._disk_cache and length < len(tokens):
            stored = self._disk_cache.find_page(parent.disk_key, tokens, longer_than=length)
            if stored:
                page = self._load_page(stored.data)
                node = self._add_node(parent, stored.tokens, page)
                return node, common_prefix_length(stored.tokens, tokens)
        if node is None:
            return None, 0
        if node.page == NO_PAGE:
            node.page = self._load_page(self._spilled.pop(node))
        self._acquire(node)
        return node, length

    def _choose_start(self, path: list[PrefixNode], tokens: Sequence[int], num_matched: int) -> int:
        """Returns the position at which the prefill starts, and releases the nodes beyond it."""
        # The options are in order of preference, and the last is always on a page boundary.
        if self._checkpoints:
            matched = tokens[:num_matched]
            self._checkpoints.load_from_disk(matched)
            options = [*self._checkpoints.lengths(matched), 0]
        else:
            options = [num_matched, num_matched - num_matched % PAGE_SIZE]

        for start in options:
            while len(path) > ceil_div(start, PAGE_SIZE):
                self._release(path.pop())
            if start % PAGE_SIZE == 0:
                break
            # A start within a page needs a private copy of that page.
            if self.available_pages and self._can_copy(path[-1]):
                break
        return start

    def _insert_unwritten_pages(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Moves a new prompt's full pages into the tree, ahead of the pass that writes them."""
        path = self._paths[sequence]
        while True:
            parent = self._leaf(path)
            page_tokens = _tokens_of_page(tokens, len(path), end=len(tokens))
            if len(page_tokens) < PAGE_SIZE or page_tokens in parent.children:
                return
            node = self._add_node(parent, page_tokens, sequence.pages[len(path)])
            node.is_written = False
            path.append(node)
            self._unwritten.append(node)

    def _insert_next_page(self, sequence: CachedSequence, page_tokens: Tokens) -> None:
        """Moves the sequence's first private page into the tree. Of two equal pages, one stays."""
        path = self._paths[sequence]
        parent = self._leaf(path)
        index = len(path)
        page = sequence.pages[index]
        node = parent.children.get(page_tokens)
        if node is None:
            path.append(self._add_node(parent, page_tokens, page))
            return

        if node in self._spilled:
            del self._spilled[node]
            node.page = page
        else:
            self._pool.free_pages.append(page)
            sequence.pages[index] = node.page
        self._acquire(node)
        path.append(node)

    def _leaf(self, path: list[PrefixNode]) -> PrefixNode:
        return path[-1] if path else self._root

    def _can_copy(self, node: PrefixNode) -> bool:
        return node.is_written and self._storage.can_move_pages

    def _add_node(self, parent: PrefixNode, tokens: Tokens, page: int) -> PrefixNode:
        """Adds a node to the tree. The caller holds its one reference."""
        disk_key = page_key(parent.disk_key, tokens) if self._disk_cache else b""
        node = PrefixNode(tokens, parent, disk_key, page, ref_count=1)
        parent.add_child(node)
        return node

    def _load_page(self, data: Array) -> int:
        """Writes the data into an available page, and returns that page. Blocks."""
        self.ensure_free_pages(1)
        page = self._pool.free_pages.pop()
        self._storage.write(data, page)
        return page

    def _spill(self, node: PrefixNode) -> None:
        """Copies the node's page to RAM, and drops the oldest page there if need be. Blocks."""
        self._spilled[node] = self._storage.read(node.page)
        if len(self._spilled) > self._max_spilled:
            oldest, _ = self._spilled.popitem(last=False)
            oldest.detach()

    def _acquire(self, node: PrefixNode) -> None:
        node.ref_count += 1
        self._idle.pop(node, None)

    def _release(self, node: PrefixNode) -> None:
        node.ref_count -= 1
        if node.ref_count == 0:
            self._idle[node] = None


def _tokens_of_page(tokens: Sequence[int], page_index: int, end: int) -> Tokens:
    """Returns the tokens on one page of a sequence, without any from position `end` on."""
    first = page_index * PAGE_SIZE
    return tuple(tokens[first : min(first + PAGE_SIZE, end)])
