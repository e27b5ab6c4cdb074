"""This module relates single tokens to text, for the responses that list them."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

from ntx_gds.tokenizer.tokenizer import Tokenizer
from ntx_gds.yield_points import yield_point

_MAX_SKIPPED_BYTES = 256


def spell(tokenizer: Tokenizer, token: int) -> bytes:
    """Returns a token's bytes. A control token decodes to nothing, so the vocabulary spells it."""
    piece = tokenizer.piece(token)
    if piece or token >= tokenizer.vocab_size:  # The embedding may be padded past the vocabulary.
        return piece
    return tokenizer.vocabulary.texts[token].encode(errors="replace")


def spell_text(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    """Returns the text of some tokens, control tokens included."""
    pieces = {}
    for token in set(token_ids):
        yield_point()
        pieces[token] = spell(tokenizer, token)
    return b"".join(pieces[token] for token in token_ids).decode(errors="replace")


def text_offsets(text: str, token_ids: Iterable[int], tokenizer: Tokenizer) -> list[int]:
    """Returns the index of the character of `text` in which each token starts."""
    data = text.encode()
    decoder = codecs.getincrementaldecoder("utf-8")()
    offsets = []
    num_chars = 0
    num_bytes = 0
    for start in _byte_offsets(data, token_ids, tokenizer):
        num_chars += len(decoder.decode(data[num_bytes:start]))
        num_bytes = start
        offsets.append(num_chars)
    return offsets


def _byte_offsets(data: bytes, token_ids: Iterable[int], tokenizer: Tokenizer) -> Iterator[int]:
    """The pieces need not spell the text, since a tokenizer may add BOS or a space, or normalize.

    A token that is not in the text takes up none of it, and the next one is searched for nearby.
    """
    position = 0
    for token in token_ids:
        yield_point()
        piece = spell(tokenizer, token)
        is_control = not tokenizer.piece(token)
        if not data.startswith(piece, position) and data.startswith(piece.lstrip(b" "), position):
            piece = piece.lstrip(b" ")

        max_skipped = 0 if is_control else _MAX_SKIPPED_BYTES
        start = data.find(piece, position, position + max_skipped + len(piece))
        if start < 0:
            yield position
        else:
            yield start
            position = start + len(piece)
