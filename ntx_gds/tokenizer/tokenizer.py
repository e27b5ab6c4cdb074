"""Turns text into token ids and ids into bytes, as llama.cpp does for the same file."""

import copy
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Protocol, Self

from gguf import TokenType

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.byte_bpe import ByteBPE
from ntx_gds.tokenizer.sentencepiece import SentencePiece
from ntx_gds.tokenizer.special_tokens import BREAK, SpecialTokens, well_formed
from ntx_gds.tokenizer.vocabulary import Vocabulary, read_vocabulary

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class WordModel(Protocol):
    """Handles the text between special tokens."""

    adds_bos: bool  # when the file does not say

    def words(self, text: str) -> Iterable[str]: ...
    def encode_word(self, word: str) -> list[int]: ...
    def decode_token(self, text: str) -> bytes: ...


class Tokenizer:
    """Holds no state between calls, so threads may share one."""

    def __init__(self, file: GGUFFile, vocabulary: Vocabulary, model: WordModel) -> None:
        self._model = model
        self.vocabulary = vocabulary
        self.specials = SpecialTokens(vocabulary, _space_eaters(file, vocabulary))
        self.vocab_size = len(vocabulary.texts)
        self.bos_id: int | None = vocabulary.roles.get("bos")
        self.eos_id: int | None = vocabulary.roles.get("eos")
        self.adds_bos = (
            file.flag("tokenizer.ggml.add_bos_token", model.adds_bos) and self.bos_id is not None
        )
        self.stop_ids = vocabulary.stop_ids

    def encode(
        self, text: str, *, add_bos: bool | None = None, parse_special: bool = True
    ) -> list[int]:
        """Adds no BOS to a text that starts with one. Surrogate escapes are encoded as the bytes they stand for."""
        return self._encode(
            well_formed(text), self.adds_bos if add_bos is None else add_bos, parse_special
        )

    def encode_with_breaks(self, text: str) -> list[int]:
        """As `encode`, but a special token with BREAK inside it stays text."""
        return self._encode(
            BREAK.join(map(well_formed, text.split(BREAK))), self.adds_bos, parse_special=True
        )

    def piece(self, token: int) -> bytes:
        """Empty for control tokens, and for the rows that pad an embedding past the vocabulary."""
        if not 0 <= token < self.vocab_size:
            return b""
        text, kind = self.vocabulary.texts[token], self.vocabulary.types[token]
        if kind == TokenType.USER_DEFINED:
            return text.encode("utf-8", "surrogateescape")
        if kind == TokenType.BYTE and (byte := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        return self._model.decode_token(text) if kind in (TokenType.NORMAL, TokenType.BYTE) else b""

    def showing(self, texts: Iterable[str]) -> Self:
        """A tokenizer whose `piece` spells these, even where they are control tokens. It encodes as this one does."""
        return self._retyped(self.specials.control.intersection(texts), TokenType.USER_DEFINED)

    def hiding(self, texts: Iterable[str]) -> Self:
        """The reverse of `showing`."""
        return self._retyped(self.specials.user_defined.intersection(texts), TokenType.CONTROL)

    def _retyped(self, texts: frozenset[str], kind: TokenType) -> Self:
        if not texts:
            return self
        other, types = copy.copy(self), list(self.vocabulary.types)
        for text in texts:
            types[self.vocabulary.special_ids[text]] = kind
        other.vocabulary = replace(self.vocabulary, types=types)
        return other

    def _encode(self, text: str, add_bos: bool, parse_special: bool) -> list[int]:
        encode_word = cache(self._model.encode_word)
        tokens: list[int] = []
        for part in self.specials.split(text, parse_control=parse_special):
            if isinstance(part, int):
                tokens.append(part)
            elif plain := part.replace(BREAK, ""):
                for word in self._model.words(plain):
                    tokens += encode_word(word)
        if add_bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            tokens.insert(0, self.bos_id)
        return tokens


def load_tokenizer(file: GGUFFile) -> Tokenizer:
    kind = file.string("tokenizer.ggml.model")
    if kind == "gpt2":
        vocabulary = read_vocabulary(file, {})
        return Tokenizer(file, vocabulary, ByteBPE(file, vocabulary))
    if kind == "llama":
        vocabulary = read_vocabulary(file, {"unknown": 0, "bos": 1, "eos": 2})
        return Tokenizer(file, vocabulary, SentencePiece(file, vocabulary))
    raise NtxError(
        f"{file.path} has the tokenizer model {kind!r:.60}, which ntx-gds does not have. "
        "Use a model with gpt2 (byte-level BPE) or llama (SentencePiece)."
    )


def _space_eaters(file: GGUFFile, vocabulary: Vocabulary) -> set[str]:
    """GGUF has no key for this, so llama.cpp recognises Phi-3, which needs it, by name."""
    if not re.search("phi-?3", file.string("general.name", ""), re.IGNORECASE):
        return set()
    return vocabulary.special_ids.keys() - {"<unk>", "<s>", "<|endoftext|>"}
