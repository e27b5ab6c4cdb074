"""The merge loop that byte-level BPE and SentencePiece share."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush


def merge_symbols(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """From single characters, joins the neighbours of lowest rank, leftmost first, until no pair has one."""
    size = len(word)
    symbols = [*word, ""]  # each at the index where it starts in the word; "" where none does
    before = list(range(-1, size))
    queue = [
        (cost, at, at + 2) for at, cost in enumerate(map(rank, word, word[1:])) if cost is not None
    ]
    heapify(queue)
    while queue:
        _, start, end = heappop(queue)
        middle = start + len(symbols[start])
        if middle in (start, end) or middle + len(symbols[middle]) != end:
            continue  # one of the two has been merged since
        symbols[start], symbols[middle], before[end] = word[start:end], "", start
        if start > 0 and (cost := rank(symbols[before[start]], symbols[start])) is not None:
            heappush(queue, (cost, before[start], end))
        if end < size and (cost := rank(symbols[start], symbols[end])) is not None:
            heappush(queue, (cost, start, end + len(symbols[end])))
    return [symbol for symbol in symbols if symbol]
