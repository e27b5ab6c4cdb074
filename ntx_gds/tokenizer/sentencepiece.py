"""SentencePiece, merged by score with byte fallback: the tokenizer model `llama`."""

import re
from collections.abc import Iterable

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.merging import merge_symbols
from ntx_gds.tokenizer.vocabulary import Vocabulary, per_token

_SPACE = "\u2581"


class SentencePiece:
    adds_bos = True

    def __init__(self, file: GGUFFile, vocabulary: Vocabulary) -> None:
        self._path = file.path
        self._ids = vocabulary.plain_ids
        self._scores: list[float] = per_token(
            file, "tokenizer.ggml.scores", len(vocabulary.texts), 0.0
        ).tolist()
        self._prefix = _SPACE if file.flag("tokenizer.ggml.add_space_prefix", True) else ""
        # No merge crosses into a space from a character that no token has before a space, so words can end there.
        joined = {
            char
            for text in self._ids
            if _SPACE in text[1:]
            for char in re.findall(f"(?s).(?={_SPACE})", text)
        }
        self._word_start = re.compile(f"(?={_SPACE})(?<![{re.escape(''.join(joined) + _SPACE)}])")

    def words(self, text: str) -> Iterable[str]:
        return self._word_start.split(self._prefix + text.replace(" ", _SPACE))

    def encode_word(self, word: str) -> list[int]:
        tokens: list[int] = []
        for symbol in merge_symbols(word, self._rank):
            if symbol in self._ids:
                tokens.append(self._ids[symbol])
            else:
                tokens.extend(
                    self._byte_token(byte, symbol)
                    for byte in symbol.encode("utf-8", "surrogateescape")
                )
        return tokens

    def decode_token(self, text: str) -> bytes:
        return text.replace(_SPACE, " ").encode("utf-8", "surrogateescape")

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _byte_token(self, byte: int, symbol: str) -> int:
        token = self._ids.get(f"<0x{byte:02X}>")
        if token is None:
            raise NtxError(
                f"{self._path} has no token for {symbol!r}, nor for its bytes. Remove it from the text."
            )
        return token
