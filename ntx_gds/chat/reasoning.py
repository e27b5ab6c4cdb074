"""Separates a model's reasoning from its answer, as the text arrives."""

from collections.abc import Iterable
from typing import Literal, Protocol

OPEN, CLOSE = "<think>", "</think>"


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def certain_length(text: str, markers: Iterable[str]) -> int:
    """How much of the text is neither a trailing start of a marker, nor white space before that or the end."""
    begun = (
        size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size])
    )
    return len(text[: len(text) - max(begun, default=0)].rstrip())


class Splitter(Protocol):
    """Both calls return what is now certain, as (reasoning, content). The sums do not depend on the text's cuts."""

    def push(self, text: str) -> tuple[str, str]: ...
    def finish(self) -> tuple[str, str]: ...


class ReasoningSplitter:
    """Reasoning is a block that opens the answer, or that the prompt left open. White space at its tags is dropped."""

    def __init__(self, prompt_tail: str) -> None:
        self._state: Literal["start", "reasoning", "content"] = (
            "reasoning" if opens_reasoning(prompt_tail) else "start"
        )
        self._held = ""
        self._after_tag = prompt_tail.rstrip().endswith((OPEN, CLOSE))

    def push(self, text: str) -> tuple[str, str]:
        self._held += text
        if self._state == "start":
            self._read_start()
        reasoning = self._read_reasoning() if self._state == "reasoning" else ""
        return reasoning, self._take(len(self._held)) if self._state == "content" else ""

    def finish(self) -> tuple[str, str]:
        rest = self._take(len(self._held))
        return (rest.rstrip(), "") if self._state == "reasoning" else ("", rest)

    def _read_start(self) -> None:
        start = self._held.lstrip()
        if start.startswith(OPEN):
            self._state, self._held, self._after_tag = "reasoning", start.removeprefix(OPEN), True
        elif not OPEN.startswith(start):
            self._state = "content"

    def _read_reasoning(self) -> str:
        before, closed, after = self._held.partition(CLOSE)
        if not closed:
            return self._take(certain_length(before, [CLOSE]))
        reasoning = self._take(len(before)).rstrip()
        self._state, self._held, self._after_tag = "content", after, True
        return reasoning

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
