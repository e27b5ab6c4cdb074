"""Byte-level BPE: the tokenizer model `gpt2`."""

import re
from collections.abc import Iterator

from tokenizers import Regex, pre_tokenizers

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.merging import merge_symbols
from ntx_gds.tokenizer.pre_tokenizers import WORD_RULES, PreTokenizer
from ntx_gds.tokenizer.vocabulary import Vocabulary

# Tokens spell each byte as a visible character: itself in Latin-1, or else the next one from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}
_BYTE_OF = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
# Where every word rule ends a word, whatever follows.
_SAFE_CUT = re.compile(r"(?<=[A-Za-z]) |(?<=[^\W\d_])[\n\uff0c\u3002]")
_CHUNK_CHARS = 1 << 14  # the splitter needs a few hundred bytes for each word that it holds
_MAX_CHUNK_CHARS = 1 << 20  # Oniguruma aborts a match that backtracks ten million times


class ByteBPE:
    def __init__(self, file: GGUFFile, vocabulary: Vocabulary) -> None:
        self._rule = _word_rule(file)
        self.adds_bos = self._rule.adds_bos
        self._ids = vocabulary.plain_ids
        merges = file.strings("tokenizer.ggml.merges")
        self._ranks = dict(
            zip(reversed(merges), reversed(range(len(merges))), strict=True)
        )  # the first copy counts
        self._splitter = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._rule.patterns]
        )

    def words(self, text: str) -> Iterator[str]:
        for chunk in _chunks(text):
            for _, (start, end) in self._splitter.pre_tokenize_str(
                _ESCAPED_BYTE.sub("\ufffd", chunk)
            ):
                yield chunk[start:end]

    def encode_word(self, word: str) -> list[int]:
        """A byte that the vocabulary lacks is dropped, as the model's own tokenizer drops it."""
        spelled = word.encode("utf-8", "surrogateescape").decode("latin-1").translate(_SPELLING)
        ids = self._ids
        if self._rule.whole_words and spelled in ids:
            return [ids[spelled]]
        symbols = merge_symbols(spelled, self._rank)
        return [
            ids[part]
            for symbol in symbols
            for part in ([symbol] if symbol in ids else symbol)
            if part in ids
        ]

    def decode_token(self, text: str) -> bytes:
        return b"".join(
            _BYTE_OF.get(char) or char.encode("utf-8", "surrogateescape") for char in text
        )

    def _rank(self, left: str, right: str) -> int | None:
        return self._ranks.get(f"{left} {right}")


def _word_rule(file: GGUFFile) -> PreTokenizer:
    name = file.string("tokenizer.ggml.pre", "") or "default"
    if name not in WORD_RULES:
        raise NtxError(
            f"{file.path} needs the pre-tokenizer {name!r:.60} (tokenizer.ggml.pre), which ntx-gds does not have. "
            f"Use a model with one of: {', '.join(sorted(WORD_RULES))}."
        )
    return WORD_RULES[name]


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        cut = _SAFE_CUT.search(text, start + _CHUNK_CHARS, start + _MAX_CHUNK_CHARS)
        end = cut.start() if cut else start + _MAX_CHUNK_CHARS
        yield text[start:end]
        start = end
