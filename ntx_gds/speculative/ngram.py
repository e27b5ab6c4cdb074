"""N-gram lookup, or prompt lookup, drafts whatever followed the latest tokens earlier in the text.

Each of the longest earlier matches gives one branch of the tree. No model runs, so a token's
probability is a rule of thumb: the longer a copy has run, the likelier it is to go on.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ntx_gds.speculative.tree import Node

_MAX_BRANCHES = 8
_MAX_NGRAM_LENGTH = 32
_MAX_DEPTH = 64
_MIN_PATH_PROB = 0.002


class _Match(NamedTuple):
    """Stands for an earlier n-gram that equals the end of the text."""

    last_position: int
    length: int


def add_ngram_drafts(
    root: Node, token_ids: Sequence[int], max_depth: int, calibration: float
) -> None:
    """Adds a branch below `root` for each match. `token_ids` ends with the root's token.

    `calibration` scales the probabilities to rates of acceptance.
    """
    depth = min(max_depth, _MAX_DEPTH)
    for rank, match in enumerate(_find_matches(token_ids)):
        first = match.last_position + 1
        # A continuation that runs into the end of the text is a loop, which may go round again.
        continuation = islice(cycle(token_ids[first : first + _MAX_DEPTH]), depth)
        node = root
        path_prob = 1.0
        discount = 1 / (rank + 1)  # Only a branch's first token competes with the better matches.
        for length, token in enumerate(continuation, start=match.length):
            draft_prob = discount * (length - 0.5) / (length + 3)
            draft_probs = node.draft_probs.setdefault("lookup", {})
            draft_probs[token] = max(draft_prob, draft_probs.get(token, 0.0))
            path_prob = path_prob * draft_prob * calibration
            if path_prob < _MIN_PATH_PROB:
                break
            node = node.add_child(token, path_prob)
            discount = 1.0


def _find_matches(token_ids: Sequence[int]) -> list[_Match]:
    """Returns the best matches. The longest come first, and among those, the latest."""
    text = np.array(token_ids)
    last_positions = np.flatnonzero(text[:-1] == text[-1])
    lengths = np.ones_like(last_positions)
    # Extend all matches backwards at once. `growing` indexes those that have matched so far.
    growing = np.arange(len(last_positions))
    for distance in range(1, min(_MAX_NGRAM_LENGTH, len(text))):
        positions = last_positions[growing] - distance
        still_matches = (positions >= 0) & (text[positions] == text[-1 - distance])
        growing = growing[still_matches]
        if len(growing) == 0:
            break
        lengths[growing] += 1

    best = np.lexsort((-last_positions, -lengths))[:_MAX_BRANCHES]
    return [_Match(int(last_positions[index]), int(lengths[index])) for index in best]
