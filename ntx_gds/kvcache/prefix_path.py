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
    first_window_page,
    new_page_table,
)
from ntx_gds.kvcache.prefix_tree import CachedPage, PrefixNode
from ntx_gds.kvcache.residency import PageResidency
from ntx_gds.kvcache.resume_points import (
    Turn,
    conversation_pages,
    is_before_regular_point,
    retire_old_turns,
)


class PrefixPath:
    """Keeps a sequence's page tables in step with the nodes that it holds.

    The sequence's first pages are those of `nodes`, which it may share with others. The rest are
    private. In a window group it holds a node's page only until the window has passed it.

    A sequence that is only loading pages from the disk has no `turn`, and may lack window pages.
    """

    def __init__(
        self, sequence: CachedSequence, root: PrefixNode, pool: PagePool, residency: PageResidency
    ) -> None:
        self.sequence = sequence
        self.nodes: list[PrefixNode] = []
        self.turn: Turn | None = None  # Only a model with window groups needs one.
        self._root = root
        self._pool = pool
        self._residency = residency
        self._first_in_window = 0  # This is an index into `nodes`.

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

        first_in_window = max(first_new, self._first_in_window)
        in_window = self.nodes[first_in_window:]
        held = [*also_hold, *(node.pages[0] for node in self.nodes[first_new:first_in_window])]
        for node in in_window:
            held += node.pages
        self._residency.hold(held)

        sequence.pages.extend([node.pages[0].page for node in nodes])
        passed = new_page_table(len(nodes) - len(in_window))
        for group, table in enumerate(sequence.window_pages, start=1):
            table.extend(passed)
            table.extend([node.pages[group].page for node in in_window])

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
        self._residency.note_conversation(conversation_pages(self._pool.windows, len(self.nodes)))
        return node

    def slide_windows(self) -> None:
        """Releases the pages that the windows have passed. All the nodes must be written."""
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

    def end_turn(self) -> None:
        """Keeps the windows at this turn's resume points, and gives up those of old turns."""
        if self.turn is None:
            return
        self.turn.end(self.nodes, self._first_in_window)
        for node in retire_old_turns(self.nodes, len(self._pool.windows)):
            self._residency.give_up(node.pages[1:])

    def release(self) -> None:
        """Empties the sequence. The pages of its nodes stay cached, and the others are freed."""
        for node in reversed(self.nodes[self._first_in_window :]):
            for cached in reversed(node.pages):
                self._residency.release(cached)
        self._residency.release_passed_nodes(reversed(self.nodes[: self._first_in_window]))
        for table in self._tables():
            del table[: len(self.nodes)]
        self._pool.truncate(self.sequence, 0)
        self.nodes.clear()
        self._first_in_window = 0

    def pages(self) -> Iterator[int]:
        """Yields every page of the pool that the sequence holds."""
        yield from self.sequence.pages
        for table in self.sequence.window_pages:
            yield from table[self._first_in_window :]

    def renumber(self, moves: Mapping[int, int]) -> None:
        """Follows the pages that a compaction has moved."""
        for group, table in enumerate(self._tables()):
            for index in range(self._first_in_window if group else 0, len(table)):
                if table[index] in moves:
                    table[index] = moves[table[index]]
                    if index < len(self.nodes):
                        self.nodes[index].pages[group].page = table[index]

    def _tables(self) -> list[PageTable]:
        return self._pool.page_tables(self.sequence)

    def _move_windows(self, length: int) -> None:
        first = first_window_page(self._pool.windows, length)
        for index in range(self._first_in_window, min(first, len(self.nodes))):
            node = self.nodes[index]
            if self.turn:
                self.turn.pass_by(node, index)
            for cached, table in zip(node.pages[1:], self.sequence.window_pages, strict=True):
                self._residency.release(cached)
                table[index] = NO_PAGE
        self._first_in_window = first

    def _add_node(self, tokens: Tokens) -> PrefixNode:
        """Adds a child to the leaf. It has no pages yet."""
        parent = self.leaf
        disk_key = page_key(parent.disk_key, tokens) if parent.disk_key else b""
        node = PrefixNode(tokens, parent, disk_key)
        windows = self._pool.windows
        # A recurrent model could not resume at a regular point, as it has no checkpoint there.
        if windows and not self._pool.is_recurrent:
            node.num_keepers = int(is_before_regular_point(windows, len(self.nodes)))
        node.pages = [CachedPage(node) for _ in range(self._pool.num_groups)]
        parent.add_child(node)
        return node
