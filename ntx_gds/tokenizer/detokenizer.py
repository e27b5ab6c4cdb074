"""The detokenizer turns generated tokens into text as they arrive."""

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from ntx_gds.tokenizer.stop_strings import StopMatcher
from ntx_gds.tokenizer.tokenizer import Tokenizer


class TextStream(Protocol):
    """Turns the tokens of a request into text. `Detokenizer` is the plain implementation."""

    @property
    def stop_string(self) -> str | None:
        """Gives the stop string that has ended the text, if one has."""

    @property
    def is_reasoning(self) -> bool:
        """Tells whether the tokens so far end inside the model's reasoning."""

    @property
    def is_at_character_end(self) -> bool:
        """Tells whether the tokens so far end with a whole UTF-8 character."""

    def push(self, token: int) -> str:
        """Takes the next token. Returns the new text that no later token can change."""

    def finish(self) -> str:
        """Returns the text that was still held back."""


# Makes a stream from a tokenizer and the stop strings.
TextStreamFactory = Callable[[Tokenizer, Sequence[str]], TextStream]


class Detokenizer:
    """Decodes tokens incrementally, and watches for stop strings. It knows nothing of reasoning."""

    is_reasoning = False

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = StopMatcher(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def stop_string(self) -> str | None:
        return self._stops.stop_string

    @property
    def is_at_character_end(self) -> bool:
        pending_bytes, _ = self._decoder.getstate()
        return not pending_bytes

    def push(self, token: int) -> str:
        """Takes the next token. Returns the new text that no later token can change.

        An incomplete character is held back, and so is text that may start a stop string.
        """
        text = self._decoder.decode(self._tokenizer.piece(token))
        return self._stops.push(text, final=False)

    def finish(self) -> str:
        """Returns the text that was still held back. An incomplete character becomes U+FFFD."""
        return self._stops.push(self._decoder.decode(b"", final=True), final=True)
