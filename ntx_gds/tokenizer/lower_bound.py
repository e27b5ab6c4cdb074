"""Gives a lower bound on a text's tokens, in a small part of the time that encoding takes.

Give each byte a share of 1/n, where n is the length of its token. The shares then add up to the
number of tokens. A token of four bytes or more contains a 4-gram of the text around each of its
bytes, so n is at most the length of the longest token that contains one of those 4-grams.
"""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.yield_points import yield_point

_GRAM_BYTES = 4
_HASH_BITS = 21  # A collision only lowers the bound.
_HASH_MULTIPLIER = np.uint32(2654435761)

_MIN_BLOCK_BYTES = 32  # A shorter text is encoded as quickly as it is bounded.
_BLOCK_CHARS = 1 << 14
_SEARCH_CHARS = 256
# NFC can join these letters to the letter before them: Hangul's jamo, and two Kirat Rai vowels.
_COMPOSING_LETTERS = frozenset(map(chr, [*range(0x1160, 0x1200), 0x16D67, 0x16D68]))
_MARK_OR_UNASSIGNED = ("Mn", "Mc", "Me", "Cn")


class LowerBound:
    """Holds, for each 4-gram, the length of the longest token that contains it.

    Args:
        tokens: The bytes of every token that ordinary text can become.
        dropped_bytes: The bytes that the tokenizer may leave out.
    """

    def __init__(self, tokens: Sequence[bytes], dropped_bytes: bytes) -> None:
        lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
        gram_hashes = _hash_grams(b"".join(tokens))
        gram_starts = np.arange(len(gram_hashes), dtype=np.int32)
        token_ends = np.repeat(lengths.cumsum(dtype=np.int32), lengths)[: len(gram_hashes)]
        token_lengths = np.repeat(lengths, lengths)[: len(gram_hashes)]
        is_inside_token = gram_starts + _GRAM_BYTES <= token_ends

        # A token that is shorter than a 4-gram can be anywhere.
        self._longest = np.full(1 << _HASH_BITS, _GRAM_BYTES - 1, np.int32)
        np.maximum.at(self._longest, gram_hashes[is_inside_token], token_lengths[is_inside_token])
        self._is_kept = np.ones(256, np.float64)
        self._is_kept[list(dropped_bytes)] = 0

    def min_tokens(self, block: bytes) -> int:
        """Returns a number of tokens that these bytes add to a text, whatever surrounds them."""
        if len(block) < _MIN_BLOCK_BYTES:
            return 0
        margin = _GRAM_BYTES - 1  # The bytes at either end have 4-grams that are not known.
        longest_by_gram = self._longest[_hash_grams(block)]
        num_inner = len(block) - 2 * margin
        shifted = [longest_by_gram[shift : shift + num_inner] for shift in range(_GRAM_BYTES)]
        longest_by_byte = np.maximum.reduce(shifted)
        inner_bytes = np.frombuffer(block, np.uint8)[margin:-margin]
        shares = self._is_kept[inner_bytes] / longest_by_byte
        return int(shares.sum())


def split_into_blocks(text: str) -> Iterator[str]:
    """Cuts a text into blocks that can each be normalized alone."""
    start = 0
    while start < len(text):
        end = _next_cut(text, start + _BLOCK_CHARS)
        yield_point()
        yield text[start:end]
        start = end


def _next_cut(text: str, earliest: int) -> int:
    """Returns the first place, from `earliest` on, that normalizing cannot reach across."""
    for start in range(earliest, len(text), _SEARCH_CHARS):
        stretch = text[start : start + _SEARCH_CHARS]
        combining_chars = "".join(filter(_may_combine, set(stretch)))
        rest = stretch.lstrip(combining_chars)
        if rest:
            return start + len(stretch) - len(rest)
        yield_point()
    return len(text)


def _may_combine(char: str) -> bool:
    """Tells whether normalizing may join the character to an earlier one, or swap the two."""
    return unicodedata.category(char) in _MARK_OR_UNASSIGNED or char in _COMPOSING_LETTERS


def _hash_grams(data: bytes) -> Array:
    """Returns the hash of the 4-gram that starts at each byte but the last three."""
    num_grams = max(len(data) - _GRAM_BYTES + 1, 0)
    grams = np.ndarray(num_grams, np.uint32, data, strides=1)
    hashes: Array = (grams * _HASH_MULTIPLIER) >> (32 - _HASH_BITS)
    return hashes
