"""Prompt lookup: what followed the latest tokens when they came before."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from ntx_gds.speculative.tree import Node

_BRANCHES = 8
_LONGEST_MATCH = 32
_DEEPEST = 64
_MIN_CHANCE = 0.002


def add_lookups(root: Node, history: Sequence[int], depth: int, trust: float) -> None:
    """`history` ends with the root's token."""
    for rank, (end, matched) in enumerate(_matches(history)):
        node, chance, share = root, 1.0, 1 / (rank + 1)
        # A match that runs into the end of the text is a loop, which may go round again.
        following = islice(cycle(history[end + 1 : end + 1 + _DEEPEST]), min(depth, _DEEPEST))
        for length, token in enumerate(following, matched):
            odds = (
                share * (length - 0.5) / (length + 3)
            )  # the longer a copy has run, the likelier it goes on
            offers = node.draft_probs.setdefault("lookup", {})
            offers[token] = max(odds, offers.get(token, 0.0))
            if (chance := chance * odds * trust) < _MIN_CHANCE:
                break
            node, share = node.child(token, chance), 1.0


def _matches(history: Sequence[int]) -> list[tuple[int, int]]:
    """Earlier places that end as the text does, and for how many tokens. The longest and latest come first."""
    text = np.array(history)
    ends = np.flatnonzero(text[:-1] == text[-1])
    lengths, alive = np.ones_like(ends), np.arange(len(ends))
    for back in range(1, min(_LONGEST_MATCH, len(text))):
        alive = alive[(ends[alive] >= back) & (text[ends[alive] - back] == text[-1 - back])]
        if not len(alive):
            break
        lengths[alive] += 1
    best = np.lexsort((-ends, -lengths))[:_BRANCHES]
    return list(zip(ends[best].tolist(), lengths[best].tolist(), strict=True))
