"""Finds a prompt's tokens in the prefix tree, and the lengths at which the prompt can resume."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import first_window_page
from ntx_gds.kvcache.prefix_tree import PrefixNode, tokens_of_page
from ntx_gds.sizes import ceil_div

_NUM_RECENT_PATHS = 4
_COMPARED_PAGES = 64  # A prompt is compared with a recent one in blocks of so many pages.


@dataclass(frozen=True)
class PrefixMatch:
    """Has the nodes, from the root's child on, that match the first `length` tokens of a prompt.

    The last node may match only in part. `windows` has the window of each group after group 0.
    """

    nodes: list[PrefixNode]
    length: int
    windows: Sequence[int]

    def resumable_lengths(self) -> Iterator[int]:
        """Yields `length` and the page boundaries below it, where `has_pages_for` allows them."""
        if self.length % PAGE_SIZE and self.has_pages_for(self.length):
            yield self.length
        num_pages = self.length // PAGE_SIZE
        while num_pages >= 0:
            gap = self._last_gap(num_pages * PAGE_SIZE)
            if gap is None:
                yield num_pages * PAGE_SIZE
                num_pages -= 1
            else:
                num_pages = gap

    def has_pages_for(self, start: int) -> bool:
        """Tells whether the window groups still have the pages for a prefill from `start`."""
        return self._last_gap(start) is None

    def cost(self, start: int) -> int:
        """Counts the pages that a prefill from `start` reads, and that no sequence holds yet."""
        end = ceil_div(start, PAGE_SIZE)
        num_pages = end - self.num_held(end)
        for node in self.nodes[first_window_page(self.windows, start) : end]:
            num_pages += sum(cached.ref_count == 0 for cached in node.pages[1:])
        return num_pages

    def num_held(self, num_nodes: int) -> int:
        """Counts those of the first nodes that some sequence holds. They come before the others."""
        return bisect_left(
            self.nodes, True, hi=num_nodes, key=lambda node: node.pages[0].ref_count == 0
        )

    def _last_gap(self, start: int) -> int | None:
        """Returns the index of the last node that lacks window pages which `start` needs."""
        first = first_window_page(self.windows, start)
        for index in reversed(range(first, ceil_div(start, PAGE_SIZE))):
            if not self.nodes[index].has_windows:
                return index
        return None


class RecentPaths:
    """Remembers the latest matches, since comparing two lists is far quicker than a tree's walk."""

    def __init__(self) -> None:
        self._recent: deque[tuple[list[int], list[PrefixNode]]] = deque(maxlen=_NUM_RECENT_PATHS)

    def remember(self, tokens: Sequence[int], nodes: Sequence[PrefixNode]) -> None:
        """Notes that these nodes, each a whole page, hold the leading tokens."""
        if len(nodes) >= _COMPARED_PAGES:
            self._recent.appendleft((list(tokens), list(nodes)))

    def known_nodes(self, tokens: Sequence[int], end: int) -> list[PrefixNode]:
        """Returns some leading nodes of the match of the tokens before position `end`."""
        block_tokens = _COMPARED_PAGES * PAGE_SIZE
        for recent_tokens, nodes in self._recent:
            limit = min(end, len(nodes) * PAGE_SIZE)
            length = 0
            while length + block_tokens <= limit:
                block = slice(length, length + block_tokens)
                if list(tokens[block]) != recent_tokens[block]:
                    break
                length += block_tokens
            # Nodes leave the tree from the end of a path, and have no pages from then on.
            num_known = bisect_left(nodes, True, hi=length // PAGE_SIZE, key=_has_left_the_tree)
            # Another conversation may share only a system prompt, which is quick to walk.
            if 2 * num_known * PAGE_SIZE >= end:
                return nodes[:num_known]
        return []


def _has_left_the_tree(node: PrefixNode) -> bool:
    return not node.pages


def match_prefix(
    root: PrefixNode,
    tokens: Sequence[int],
    end: int,
    windows: Sequence[int],
    known: Sequence[PrefixNode] = (),
) -> PrefixMatch:
    """Matches the tokens before position `end`. The `known` nodes match their first pages."""
    nodes = list(known)
    leaf = nodes[-1] if nodes else root
    # A long conversation has thousands of whole pages, so they have a loop of their own.
    for page_end in range((len(nodes) + 1) * PAGE_SIZE, end + 1, PAGE_SIZE):
        child = leaf.children.get(tuple(tokens[page_end - PAGE_SIZE : page_end]))
        if child is None:
            break
        nodes.append(child)
        leaf = child

    length = len(nodes) * PAGE_SIZE
    partial_node, num_matched = leaf.best_match(tokens_of_page(tokens, len(nodes), end))
    if partial_node:
        nodes.append(partial_node)
    return PrefixMatch(nodes, length + num_matched, windows)
