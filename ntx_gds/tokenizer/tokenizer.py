"""The tokenizer turns text into token ids and ids into bytes, as llama.cpp does with the file."""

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
from ntx_gds.tokenizer.normalizer import Normalizer
from ntx_gds.tokenizer.sentencepiece import SentencePiece
from ntx_gds.tokenizer.special_tokens import BREAK, SpecialTokens, replace_stray_surrogates
from ntx_gds.tokenizer.vocabulary import Vocabulary, read_vocabulary

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenizerModel(Protocol):
    """Encodes the text between special tokens. `tokenizer.ggml.model` names the algorithm."""

    adds_bos: bool  # This is the default for a file without `tokenizer.ggml.add_bos_token`.

    def pre_tokenize(self, text: str) -> Iterable[str]:
        """Splits the text into words, each of which can be encoded by itself."""

    def encode_word(self, word: str) -> list[int]:
        """Returns the token ids of a word."""

    def decode_token(self, text: str) -> bytes:
        """Returns the bytes that the text of an ordinary token spells."""


class Tokenizer:
    """Encodes text and decodes tokens. It keeps no state between calls, so threads may share it."""

    def __init__(self, file: GGUFFile, vocabulary: Vocabulary, model: TokenizerModel) -> None:
        self._model = model
        self._normalizer = Normalizer(file)
        self.vocabulary = vocabulary
        self.specials = SpecialTokens(vocabulary, _rstrip_tokens(file, vocabulary))
        self.vocab_size = len(vocabulary.texts)
        self.bos_id: int | None = vocabulary.roles.get("bos")
        wants_bos = file.flag("tokenizer.ggml.add_bos_token", model.adds_bos)
        self.adds_bos = wants_bos and self.bos_id is not None
        self.stop_ids = vocabulary.stop_ids
        self.suppressed_ids = vocabulary.suppressed_ids

    def encode(
        self, text: str, *, add_bos: bool | None = None, parse_special: bool = True
    ) -> list[int]:
        """Returns the token ids of the text. Surrogate escapes count as the bytes they stand for.

        Args:
            add_bos: The default is the file's setting. A text that starts with BOS gets no second.
            parse_special: Control tokens in the text become their ids. User-defined ones always do.
        """
        if add_bos is None:
            add_bos = self.adds_bos
        text = replace_stray_surrogates(text)
        return self._encode(text, add_bos=add_bos, parse_special=parse_special)

    def encode_with_breaks(self, text: str) -> list[int]:
        """Encodes as `encode` does, except that a special token with a BREAK in it stays text."""
        parts = [replace_stray_surrogates(part) for part in text.split(BREAK)]
        return self._encode(BREAK.join(parts), add_bos=self.adds_bos, parse_special=True)

    def piece(self, token: int) -> bytes:
        """Returns the bytes of a token.

        They are empty for control tokens, and for ids that pad the embedding past the vocabulary.
        """
        if not 0 <= token < self.vocab_size:
            return b""
        text = self.vocabulary.texts[token]
        token_type = self.vocabulary.types[token]
        if token_type == TokenType.NORMAL:
            return self._model.decode_token(text)
        if token_type == TokenType.USER_DEFINED:
            return text.encode("utf-8", "surrogateescape")
        if token_type == TokenType.BYTE:
            match = _BYTE_TOKEN.fullmatch(text)
            return bytes.fromhex(match[1]) if match else self._model.decode_token(text)
        return b""

    def with_visible_tokens(self, texts: Iterable[str]) -> Self:
        """Returns a tokenizer that decodes these control tokens to their text. It encodes alike."""
        hidden = self.specials.control.intersection(texts)
        return self._with_token_type(hidden, TokenType.USER_DEFINED)

    def with_hidden_tokens(self, texts: Iterable[str]) -> Self:
        """Returns a tokenizer that decodes these user-defined tokens to b"". It encodes alike."""
        shown = self.specials.user_defined.intersection(texts)
        return self._with_token_type(shown, TokenType.CONTROL)

    def _with_token_type(self, texts: frozenset[str], token_type: TokenType) -> Self:
        if not texts:
            return self
        types = list(self.vocabulary.types)
        for text in texts:
            types[self.vocabulary.special_ids[text]] = token_type
        tokenizer = copy.copy(self)
        tokenizer.vocabulary = replace(self.vocabulary, types=types)
        return tokenizer

    def _encode(self, text: str, *, add_bos: bool, parse_special: bool) -> list[int]:
        encode_word = cache(self._model.encode_word)  # The cache lasts for this call only.
        token_ids: list[int] = []
        for fragment in self.specials.split(text, parse_control=parse_special):
            if isinstance(fragment, int):
                token_ids.append(fragment)
                continue
            # The special tokens are already split off, so normalizing cannot form one.
            plain_text = self._normalizer.normalize(fragment.replace(BREAK, ""))
            if plain_text:
                for word in self._model.pre_tokenize(plain_text):
                    token_ids += encode_word(word)

        if add_bos and self.bos_id is not None and token_ids[:1] != [self.bos_id]:
            token_ids.insert(0, self.bos_id)
        return token_ids


def load_tokenizer(file: GGUFFile) -> Tokenizer:
    """Builds the tokenizer that the file's metadata describes."""
    model_name = file.string("tokenizer.ggml.model")
    if model_name == "gpt2":
        vocabulary = read_vocabulary(file, default_roles={})
        return Tokenizer(file, vocabulary, ByteBPE(file, vocabulary))
    if model_name == "llama":
        vocabulary = read_vocabulary(file, default_roles=_SENTENCEPIECE_DEFAULT_IDS)
        return Tokenizer(file, vocabulary, SentencePiece(file, vocabulary))
    raise NtxError(
        f"{file.path} has the tokenizer model {model_name!r:.60}, which ntx-gds does not have. "
        "Use a model with gpt2 (byte-level BPE) or llama (SentencePiece)."
    )


def _rstrip_tokens(file: GGUFFile, vocabulary: Vocabulary) -> set[str]:
    """Returns the special tokens that swallow the white space after them.

    GGUF has no key for this. Phi-3 needs it, and llama.cpp recognises that model by its name.
    """
    model_name = file.string("general.name", "")
    if not re.search("phi-?3", model_name, re.IGNORECASE):
        return set()
    return vocabulary.special_ids.keys() - {"<unk>", "<s>", "<|endoftext|>"}
