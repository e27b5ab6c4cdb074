"""DRY's sequence breakers are texts. This module finds the tokens that spell them.

As in llama.cpp, a token that holds a whole breaker is one by itself. A token that ends with the
start of a breaker is a *head*, and the tokens of the rest are its *tail*.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.tokenizer.special_tokens import SpecialTokens
from ntx_gds.tokenizer.tokenizer import Tokenizer
from ntx_gds.yield_points import yield_point

# llama.cpp cuts a breaker and its tails to these lengths.
_MAX_BREAKER_BYTES = 40
_MAX_TAIL_TOKENS = 20
_CACHED_LISTS = 8  # So many lists of breakers are kept for each tokenizer.
_TOKENS_PER_YIELD = 1024

Tail = tuple[int, ...]


class SequenceBreakers:
    """Knows the tokens of one list of breakers. Requests may share it."""

    def __init__(self, tails_by_head: dict[int, set[Tail]]) -> None:
        self._tails_by_head = tails_by_head
        # The last entry of each table stands for all higher token ids.
        table_size = max(tails_by_head, default=0) + 2
        self._is_head = np.zeros(table_size, bool)
        self._is_head[list(tails_by_head)] = True
        self._is_breaker = np.zeros(table_size, bool)
        self._is_breaker[[head for head, tails in tails_by_head.items() if () in tails]] = True

    def is_breaker(self, tokens: Array) -> Array:
        """Tells for each token whether it is a breaker by itself."""
        return self._is_breaker.take(tokens, mode="clip")

    def unbroken_length(self, text: Array, limit: int) -> int:
        """Returns how many tokens follow the text's latest breaker, or `limit` if that is less."""
        recent = text[-(limit + _MAX_TAIL_TOKENS + 1) :]
        head_positions = np.flatnonzero(self._is_head.take(recent, mode="clip"))
        for position in head_positions[::-1].tolist():
            head, *after = recent[position : position + 1 + _MAX_TAIL_TOKENS].tolist()
            tails = self._tails_by_head[head]
            tail_lengths = [len(tail) for tail in tails if tuple(after[: len(tail)]) == tail]
            if tail_lengths:
                return min(len(recent) - 1 - position - max(tail_lengths), limit)
        return limit


class _Cache(NamedTuple):
    token_texts: list[bytes]
    breakers: dict[tuple[str, ...], SequenceBreakers]


# A tokenizer's copies share its special tokens, so they share a cache too.
_caches: WeakKeyDictionary[SpecialTokens, _Cache] = WeakKeyDictionary()


def find_breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> SequenceBreakers:
    """Returns the tokens of these breakers. The first call for a list scans the vocabulary."""
    if tokenizer.specials not in _caches:
        _caches[tokenizer.specials] = _Cache(_token_texts(tokenizer), {})
    cache = _caches[tokenizer.specials]

    breakers = cache.breakers.get(texts)
    if breakers is None:
        breakers = _scan_vocabulary(tokenizer, cache.token_texts, texts)
        if len(cache.breakers) >= _CACHED_LISTS:
            cache.breakers.clear()
        cache.breakers[texts] = breakers
    return breakers


def _token_texts(tokenizer: Tokenizer) -> list[bytes]:
    """Returns the bytes of each token. A control token has those of its name."""
    texts = []
    for token, name in enumerate(tokenizer.vocabulary.texts):
        if token % _TOKENS_PER_YIELD == 0:
            yield_point()
        texts.append(tokenizer.piece(token) or name.encode("utf-8", "surrogateescape"))
    return texts


def _scan_vocabulary(
    tokenizer: Tokenizer, token_texts: Sequence[bytes], texts: tuple[str, ...]
) -> SequenceBreakers:
    tails_by_head: defaultdict[int, set[Tail]] = defaultdict(set)
    for breaker in {text.encode("utf-8", "replace")[:_MAX_BREAKER_BYTES] for text in texts if text}:
        yield_point()
        tail_by_start = {
            breaker[:length]: _encode_tail(tokenizer, breaker[length:])
            for length in range(1, len(breaker))
        }
        starts = tuple(tail_by_start)
        for token, token_text in enumerate(token_texts):
            if breaker[0] not in token_text:
                continue
            if breaker in token_text:
                tails_by_head[token].add(())
            elif token_text.endswith(starts):
                tails = [tail_by_start[start] for start in starts if token_text.endswith(start)]
                tails_by_head[token].update(tails)
    return SequenceBreakers(tails_by_head)


def _encode_tail(tokenizer: Tokenizer, rest: bytes) -> Tail:
    text = rest.decode("utf-8", "surrogateescape")
    return tuple(tokenizer.encode(text, add_bos=False, parse_special=False)[:_MAX_TAIL_TOKENS])
