"""Merges a long word a window at a time, with the same result as merging it whole.

Merging takes about a hundred bytes for each character, and cannot be interrupted.
"""

from collections.abc import Callable
from functools import lru_cache

from ntx_gds.yield_points import yield_point

_MAX_SHORT_CHARS = 64
_WINDOW_CHARS = 2048
_MIN_OVERLAP_SYMBOLS = 2
_NUM_CACHED_WINDOWS = 64


def merge_word(word: str, merge: Callable[[str], list[str]]) -> list[str]:
    """Returns `merge(word)`, the symbols into which BPE joins the word's characters.

    A list of symbols is BPE's result exactly if every two neighbours in it are BPE's result for
    their own text. So two results that share a symbol can be spliced at it. Each window is merged
    together with the last few symbols, and with more of them if the first of those does not last.
    """
    if len(word) <= _MAX_SHORT_CHARS:
        return merge(word)

    cached_merge = lru_cache(_NUM_CACHED_WINDOWS)(merge)  # In a run of spaces, windows repeat.
    symbols: list[str] = []
    for start in range(0, len(word), _WINDOW_CHARS):
        window = word[start : start + _WINDOW_CHARS]
        overlap = _MIN_OVERLAP_SYMBOLS
        while True:
            yield_point()
            splice_at = max(len(symbols) - overlap, 0)
            merged = cached_merge("".join(symbols[splice_at:]) + window)
            if splice_at == 0 or merged[0] == symbols[splice_at]:
                break
            overlap *= 2
        symbols[splice_at:] = merged
    return symbols
