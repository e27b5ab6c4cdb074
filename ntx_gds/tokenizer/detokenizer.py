"""Turns generated tokens into text as they arrive."""

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.tokenizer import Tokenizer


class TextStream(Protocol):
    @property
    def stopped(self) -> bool: ...
    def push(self, token: int) -> str: ...
    def finish(self) -> str: ...


TextStreamFactory = Callable[
    [Tokenizer, Sequence[str]], TextStream
]  # from a tokenizer and stop strings


class Detokenizer:
    """The text ends before the stop string that is completed first, wherever the tokens' edges fall."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), *, lead: str = "") -> None:
        """`lead` is written first, and no stop string matches in it."""
        if "" in stops:
            raise NtxError("a stop string is empty, so it would end the text at once. Remove it.")
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = tuple(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._lead = "", lead

    def push(self, token: int) -> str:
        """The text that is now certain. Part of a character, or what may start a stop string, waits."""
        lead, self._lead = self._lead, ""
        return lead + self._advance(self._tokenizer.piece(token), final=False)

    def finish(self) -> str:
        """Whatever was still waiting. An unfinished character becomes U+FFFD."""
        return self._advance(b"", final=True)

    def _advance(self, piece: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        if not self._stops:
            return text
        if matches := [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]:
            self.stopped = True
            return text[: min(matches)[1]]
        certain = len(text) if final else self._possible_stop_start(text)
        self._held = text[certain:]
        return text[:certain]

    def _possible_stop_start(self, text: str) -> int:
        starts = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        return next(starts, len(text))
