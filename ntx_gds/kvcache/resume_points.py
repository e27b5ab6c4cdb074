"""Chooses the nodes of the prefix tree whose sliding-window pages are worth keeping.

A prompt can resume only at a length whose whole window is cached. A token of a window may take 25
times what a token of the context does, so windows are kept only at these *resume points*:
- Those of a *turn*, which is one request: where its prompt left the cached text, near the end of
  that prompt, and at the end of its answer. A conversation keeps its first turn, which is near the
  end of a system prompt, and its latest ones.
- Points at regular intervals, which bound the prefill after any other change.

A node's `num_keepers` counts its reasons to be kept. residency.py drops the others' windows first.
"""

from collections.abc import Iterator, Sequence

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import first_window_page, pages_of_window
from ntx_gds.kvcache.prefix_tree import PrefixNode
from ntx_gds.kvcache.state_checkpoints import CHECKPOINT_DISTANCES
from ntx_gds.sizes import ceil_div

# The next prompt may leave this one anywhere in so many last tokens, as a template rewrites them.
_REWRITTEN_TOKENS = 64
# A new conversation leaves an earlier one's first prompt where that one's first message began. A
# recurrent model needs a point at each of its checkpoints.
_DISTANCES_FROM_END = (*CHECKPOINT_DISTANCES, 2048, 8192)
# The regular points take one page for so many of group 0, and so do a conversation's middle turns.
_PAGES_PER_KEPT_PAGE = 8
_LATEST_TURNS = 2  # An edit of the last message resumes from the turn before it.
_TYPICAL_POINTS = 10  # The first and the latest turns have about so many points together.
_MAX_TURNS_PER_NODE = 8  # Any earlier turn keeps its windows until they are evicted.


class Turn:
    """Collects the nodes that one request keeps, as its window passes them.

    Args:
        start: Its prefill starts here.
        num_matched: So many of its prompt's tokens were cached, with or without windows.
    """

    def __init__(
        self, windows: Sequence[int], start: int, num_matched: int, prompt_length: int
    ) -> None:
        rewritten = range(max(prompt_length - _REWRITTEN_TOKENS, start), prompt_length + 1)
        points = [num_matched, *(prompt_length - distance for distance in _DISTANCES_FROM_END)]
        spans = [rewritten, *(range(point, point + 1) for point in points if point >= start)]
        self._wanted = [
            range(first_window_page(windows, span[0]), ceil_div(span[-1], PAGE_SIZE))
            for span in spans
        ]
        # The conversation's later prompts will have at least so many of this one's pages.
        self._num_lasting = (prompt_length - _REWRITTEN_TOKENS) // PAGE_SIZE
        self._kept: list[PrefixNode] = []

    def pass_by(self, node: PrefixNode, index: int) -> None:
        """Notes that the window is about to leave the node of this index."""
        if any(index in pages for pages in self._wanted):
            self._keep(node)

    def end(self, path: Sequence[PrefixNode], first_in_window: int) -> None:
        """Keeps the last window, and files the turn where the conversation's next will find it."""
        for node in path[first_in_window:]:
            self._keep(node)
        num_lasting = min(self._num_lasting, len(path))
        if num_lasting > 0:
            anchor = path[num_lasting - 1]
            anchor.turns = (*anchor.turns, self._kept)[-_MAX_TURNS_PER_NODE:]

    def _keep(self, node: PrefixNode) -> None:
        node.num_keepers += 1
        self._kept.append(node)


def retire_old_turns(path: Sequence[PrefixNode], num_windows: int) -> Iterator[PrefixNode]:
    """Forgets a conversation's old turns. Yields the nodes that then have no keeper."""
    anchors = [node for node in path if node.turns]
    spare_pages = len(path) // _PAGES_PER_KEPT_PAGE
    for anchor in reversed(anchors[1:-_LATEST_TURNS]):
        nodes = [node for turn in anchor.turns for node in turn]
        spare_pages -= len(nodes) * num_windows
        if spare_pages >= 0:
            continue
        anchor.turns = ()
        for node in nodes:
            node.num_keepers -= 1
            if not node.num_keepers:
                yield node


def is_before_regular_point(windows: Sequence[int], index: int) -> bool:
    """Tells whether the node of this index lies in the window of a regular point."""
    num_pages = pages_of_window(windows)
    interval = _PAGES_PER_KEPT_PAGE * num_pages * len(windows)
    return index % interval >= interval - num_pages


def conversation_pages(windows: Sequence[int], num_nodes: int) -> int:
    """Estimates the pages, of all groups together, that a conversation of so many nodes keeps."""
    nodes_per_point = pages_of_window(windows) + _REWRITTEN_TOKENS // PAGE_SIZE
    turn_pages = _TYPICAL_POINTS * nodes_per_point * len(windows)
    other_pages = 2 * num_nodes // _PAGES_PER_KEPT_PAGE
    return num_nodes + min(turn_pages + other_pages, num_nodes * len(windows))
