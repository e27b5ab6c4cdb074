"""Made-up byte-level BPE vocabularies of any size."""

from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode


def byte_level_vocab(
    size: int, specials: Sequence[str], pre: str, bos: str, eos: str
) -> dict[str, Any]:
    """Tokenizer metadata. Ids 0 to 255 are the bytes, short lower-case words follow, and the specials come last."""
    spelling = bytes_to_unicode()
    words = list(islice(_words(spelling[ord(" ")]), size - 256 - len(specials)))
    tokens = [*(spelling[byte] for byte in range(256)), *words, *specials]
    types = [TokenType.NORMAL.value] * (256 + len(words)) + [TokenType.CONTROL.value] * len(
        specials
    )
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": tokens.index(bos),
        "tokenizer.ggml.eos_token_id": tokens.index(eos),
    }


def _words(space: str) -> Iterator[str]:
    """Shortest first, so each is an earlier token and one more letter."""
    for letters in count(1):
        yield from map("".join, product(space + ascii_lowercase, *[ascii_lowercase] * letters))
