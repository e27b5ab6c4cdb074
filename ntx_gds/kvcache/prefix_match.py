"""Finds a prompt's tokens in the prefix tree, and the lengths at which the prompt can resume."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import first_pages_in_use
from ntx_gds.kvcache.prefix_tree import PrefixNode, tokens_of_page
from ntx_gds.sizes import ceil_div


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
        for num_pages in range(self.length // PAGE_SIZE, -1, -1):
            if self.has_pages_for(num_pages * PAGE_SIZE):
                yield num_pages * PAGE_SIZE

    def has_pages_for(self, start: int) -> bool:
        """Tells whether the window groups still have the pages for a prefill from `start`."""
        first_pages = first_pages_in_use(self.windows, start)
        for group in range(1, len(first_pages)):
            nodes = self.nodes[first_pages[group] : ceil_div(start, PAGE_SIZE)]
            if any(node.pages[group].is_lost for node in reversed(nodes)):
                return False
        return True

    def cost(self, start: int) -> int:
        """Counts the pages that a prefill from `start` reads, and that no sequence holds yet."""
        end = ceil_div(start, PAGE_SIZE)
        num_pages = 0
        for group, first in enumerate(first_pages_in_use(self.windows, start)):
            num_pages += sum(node.pages[group].ref_count == 0 for node in self.nodes[first:end])
        return num_pages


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
