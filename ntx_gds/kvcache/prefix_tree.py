"""The prefix cache finds its pages in a tree of tokens that has one node for each page."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import NO_PAGE, CachedSequence, Tokens, common_prefix_length


@dataclass(eq=False, slots=True)
class CachedPage:
    """Says where one page group's KV of a node is: in the pool, spilled to RAM, or nowhere."""

    node: "PrefixNode"
    page: int = NO_PAGE
    spilled: Array | None = None
    ref_count: int = 0  # So many sequences hold it.

    @property
    def is_lost(self) -> bool:
        return self.page == NO_PAGE and self.spilled is None


@dataclass(eq=False, slots=True)
class PrefixNode:
    """Stands for the KV of up to a page of tokens, which follow the tokens of its ancestors.

    Only a node with a full page has children. The root has no tokens and no page. A node stays in
    the tree for as long as it has its page of group 0. It may lose those of the window groups.
    """

    tokens: Tokens
    parent: "PrefixNode | None"
    disk_key: bytes  # The disk cache files this node's children under this key.
    pages: list[CachedPage] = field(default_factory=list)  # There is one for each page group.
    writer: CachedSequence | None = None  # Its rows in the next pass write the pages.
    is_saved: bool = False  # The page came from the disk cache, or was handed to it.
    has_saved_windows: bool = False  # That included its pages of the window groups.
    num_keepers: int = 0  # So many resume points need its window pages (see resume_points.py).
    # Each turn whose prompt ended just after this node has a list of the nodes that it keeps.
    turns: tuple[list["PrefixNode"], ...] = ()
    has_draft_kv: bool = False  # A separate draft model has written its part of the whole page.
    children: dict[Tokens, "PrefixNode"] = field(default_factory=dict)
    _sorted_keys: list[Tokens] = field(default_factory=list)  # These are the keys of `children`.

    @property
    def has_windows(self) -> bool:
        """Tells whether it has lost none of its pages of the window groups."""
        return not any(cached.is_lost for cached in self.pages[1:])

    def add_child(self, child: "PrefixNode") -> None:
        self.children[child.tokens] = child
        insort(self._sorted_keys, child.tokens)

    def detach(self) -> None:
        """Removes this node from the tree. It must be a leaf."""
        parent = self.parent
        assert parent and not self.children
        del parent.children[self.tokens]
        index = bisect_left(parent._sorted_keys, self.tokens)
        del parent._sorted_keys[index]
        self.pages.clear()
        self.turns = ()

    def best_match(self, tokens: Tokens) -> tuple["PrefixNode | None", int]:
        """Finds the child that shares the most leading tokens with `tokens`, and how many.

        Returns None and 0 if no child shares any.
        """
        equal_child = self.children.get(tokens)
        if equal_child:
            return equal_child, len(tokens)

        # In sorted order, the best match is one of the two neighbours of `tokens`.
        index = bisect_left(self._sorted_keys, tokens)
        neighbours = self._sorted_keys[max(index - 1, 0) : index + 1]
        best_child = None
        best_length = 0
        for neighbour in neighbours:
            length = common_prefix_length(neighbour, tokens)
            if length > best_length:
                best_child = self.children[neighbour]
                best_length = length
        return best_child, best_length


def tokens_of_page(tokens: Sequence[int], page_index: int, end: int) -> Tokens:
    """Returns the tokens on one page of a sequence, without any from position `end` on."""
    first = page_index * PAGE_SIZE
    return tuple(tokens[first : min(first + PAGE_SIZE, end)])
