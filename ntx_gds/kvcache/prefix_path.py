"""A path is a running sequence's hold on the prefix tree."""

from collections.abc import Iterator, Mapping, Sequence

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.page_file import page_key
from ntx_gds.kvcache.pages import (
    NO_PAGE,
    CachedSequence,
    PagePool,
    PageTable,
    Tokens,
    first_pages_in_use,
)
from ntx_gds.kvcache.prefix_tree import CachedPage, PrefixNode
from ntx_gds.kvcache.residency import PageResidency


class PrefixPath:
    """Keeps a sequence's page tables in step with the nodes that it holds.

    The sequence's first pages are those of `nodes`, which it may share with others. The rest are
    private. In a window group it holds a node's page only until the window has passed it.
    """

    def __init__(
        self, sequence: CachedSequence, root: PrefixNode, pool: PagePool, residency: PageResidency
    ) -> None:
        self.sequence = sequence
        self.nodes: list[PrefixNode] = []
        self.num_saved = 0  # So many of the nodes have been offered to the disk cache.
        self._root = root
        self._pool = pool
        self._residency = residency
        self._first_held = [0] * pool.num_groups  # This is an index into `nodes`, for each group.
        self._nodes_at_slide = 0  # The windows move only when the path has grown.

    @property
    def leaf(self) -> PrefixNode:
        return self.nodes[-1] if self.nodes else self._root

    @property
    def num_tokens(self) -> int:
        """Counts the tokens of the nodes, as if all were full."""
        return len(self.nodes) * PAGE_SIZE

    def jump(self, nodes: Sequence[PrefixNode], also_hold: Sequence[CachedPage] = ()) -> None:
        """Gives up the private pages, and moves the sequence to the end of these further nodes.

        The pages in `also_hold` get a reference too, which the caller must release.
        """
        sequence = self.sequence
        first_new = len(self.nodes)
        for table in self._tables():
            while len(table) > first_new:
                self._pool.give_back(table.pop())
        sequence.draft_length = min(sequence.draft_length, self.num_tokens)
        sequence.length = self.num_tokens + len(nodes) * PAGE_SIZE
        self._move_windows(sequence.length)
        self.nodes += nodes

        self._residency.hold([*also_hold, *self._held_pages(first_new)])
        for group, table in enumerate(self._tables()):
            held_nodes = self.nodes[max(first_new, self._first_held[group]) :]
            table.extend([NO_PAGE] * (len(nodes) - len(held_nodes)))
            table.extend([node.pages[group].page for node in held_nodes])

    def insert(self, tokens: Tokens) -> PrefixNode:
        """Moves each group's first private page into the tree. Of two equal pages, one stays."""
        sequence = self.sequence
        index = len(self.nodes)
        node = self.leaf.children.get(tokens) or self._add_node(tokens)
        if node.pages[0].page == NO_PAGE:
            node.has_draft_kv = False
        elif not node.has_draft_kv:
            sequence.draft_length = min(sequence.draft_length, self.num_tokens)

        for cached, table in zip(node.pages, self._tables(), strict=True):
            self._residency.hold_equal(cached, table[index])
            table[index] = cached.page
        self.nodes.append(node)
        self._residency.note_conversation(len(self.nodes) * len(node.pages))
        return node

    def slide_windows(self) -> None:
        """Releases the pages that the windows have passed. All the nodes must be written."""
        if len(self.nodes) != self._nodes_at_slide:
            self._nodes_at_slide = len(self.nodes)
            self._move_windows(self.num_tokens)

    def share_draft_kv(self) -> None:
        """Marks the nodes whose draft KV the sequence has written, and counts in the others'."""
        sequence = self.sequence
        while sequence.draft_nodes < len(self.nodes):
            node = self.nodes[sequence.draft_nodes]
            end = (sequence.draft_nodes + 1) * PAGE_SIZE
            if sequence.draft_length < end and not node.has_draft_kv:
                return
            node.has_draft_kv = True
            sequence.draft_length = max(sequence.draft_length, end)
            sequence.draft_nodes += 1

    def roll_back(self, length: int) -> None:
        """Undoes a pass that began at `length`. The caller removes the unwritten nodes."""
        while self.leaf.writer is self.sequence:
            self.nodes.pop()  # Its pages are private again.
        if self.leaf.writer:
            self.release()
        else:
            self._pool.truncate(self.sequence, length)

    def release(self) -> None:
        """Empties the sequence. The pages of its nodes stay cached, and the others are freed."""
        for cached in reversed(self._held_pages(0)):
            self._residency.release(cached)
        for table in self._tables():
            del table[: len(self.nodes)]
        self._pool.truncate(self.sequence, 0)
        self.nodes.clear()
        self._nodes_at_slide = 0
        self._first_held = [0] * self._pool.num_groups

    def pages(self) -> Iterator[int]:
        """Yields every page of the pool that the sequence holds."""
        for first, table in zip(self._first_held, self._tables(), strict=True):
            yield from table[first:]

    def renumber(self, moves: Mapping[int, int]) -> None:
        """Follows the pages that a compaction has moved."""
        for group, table in enumerate(self._tables()):
            for index in range(self._first_held[group], len(table)):
                if table[index] in moves:
                    table[index] = moves[table[index]]
                    if index < len(self.nodes):
                        self.nodes[index].pages[group].page = table[index]

    def _tables(self) -> list[PageTable]:
        return self._pool.page_tables(self.sequence)

    def _held_pages(self, first_node: int) -> list[CachedPage]:
        """Lists the pages that the sequence holds from a node on, by node and then by group."""
        # Most nodes of a long sequence are behind every window, and count only in group 0.
        windows_start = max(first_node, min(self._first_held[1:], default=len(self.nodes)))
        held = [node.pages[0] for node in self.nodes[first_node:windows_start]]
        for index in range(windows_start, len(self.nodes)):
            pages = zip(self.nodes[index].pages, self._first_held, strict=True)
            held += [cached for cached, first in pages if index >= first]
        return held

    def _move_windows(self, length: int) -> None:
        first_pages = first_pages_in_use(self._pool.windows, length)
        if first_pages == self._first_held:
            return
        for group, table in enumerate(self._tables()):
            for index in range(self._first_held[group], min(first_pages[group], len(self.nodes))):
                self._residency.release(self.nodes[index].pages[group])
                table[index] = NO_PAGE
        self._first_held = first_pages

    def _add_node(self, tokens: Tokens) -> PrefixNode:
        """Adds a child to the leaf. It has no pages yet."""
        parent = self.leaf
        disk_key = page_key(parent.disk_key, tokens) if parent.disk_key else b""
        node = PrefixNode(tokens, parent, disk_key)
        node.pages = [CachedPage(node) for _ in range(self._pool.num_groups)]
        parent.add_child(node)
        return node
