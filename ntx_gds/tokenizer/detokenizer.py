"""The detokenizer turns generated tokens into text as they arrive."""

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.tokenizer import Tokenizer


class TextStream(Protocol):
    """Turns the tokens of a request into text. `Detokenizer` is the plain implementation."""

    @property
    def stop_string(self) -> str | None:
        """Gives the stop string that has ended the text, if one has."""

    def push(self, token: int) -> str:
        """Takes the next token. Returns the new text that no later token can change."""

    def finish(self) -> str:
        """Returns the text that was still held back."""


# Makes a stream from a tokenizer and the stop strings.
TextStreamFactory = Callable[[Tokenizer, Sequence[str]], TextStream]


class Detokenizer:
    """Decodes tokens incrementally, and watches for stop strings.

    The text ends before the stop string that is completed first, wherever the token boundaries
    fall. `prefix` is written before the first token's text, and no stop string matches in it.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), *, prefix: str = ""
    ) -> None:
        if "" in stops:
            raise NtxError("a stop string is empty, so it would end the text at once. Remove it.")
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._stops = tuple(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held_text = ""
        self._prefix = prefix

    def push(self, token: int) -> str:
        """Takes the next token. Returns the new text that no later token can change.

        An incomplete character is held back, and so is text that may start a stop string.
        """
        prefix = self._prefix
        self._prefix = ""
        return prefix + self._decode(self._tokenizer.piece(token), final=False)

    def finish(self) -> str:
        """Returns the text that was still held back. An incomplete character becomes U+FFFD."""
        return self._decode(b"", final=True)

    def _decode(self, piece: bytes, *, final: bool) -> str:
        if self.stop_string:
            return ""
        text = self._held_text + self._decoder.decode(piece, final)
        if not self._stops:
            return text

        self.stop_string = self._find_stop(text)
        if self.stop_string:
            return text[: text.index(self.stop_string)]

        num_certain = len(text) if final else self._find_partial_stop(text)
        self._held_text = text[num_certain:]
        return text[:num_certain]

    def _find_stop(self, text: str) -> str | None:
        """Returns the stop string that ends first. Of a tie, the longest wins."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        _, _, first_stop = min(matches)
        return first_stop

    def _find_partial_stop(self, text: str) -> int:
        """Returns where the longest suffix that begins a stop string starts, or else the length."""
        for start in range(len(text)):
            suffix = text[start:]
            if any(stop.startswith(suffix) for stop in self._stops):
                return start
        return len(text)
