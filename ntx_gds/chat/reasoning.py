"""Separates a model's reasoning from its answer, as the text arrives."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# These template variables say how much to reason. A template reads one if it has the pattern.
REASONING_VARIABLES = {
    "reasoning_effort": "reasoning_effort",
    "enable_thinking": "enable_thinking",
    "thinking": r"(?<![\w.])thinking is (?:not )?defined",  # DeepSeek V3.1 has this one.
}

ReplyPart = Literal["reasoning", "content"]


class ReasoningBudget(NamedTuple):
    """Once the reasoning has `max_tokens` tokens, the model is made to write `closing_ids`."""

    max_tokens: int
    closing_ids: Sequence[int]


def opens_reasoning(prompt: str) -> bool:
    """Tells whether the prompt ends with the opening tag, so that the reply starts as reasoning."""
    return prompt.rstrip().endswith(THINK_OPEN)


def certain_length(text: str, markers: Iterable[str]) -> int:
    """Returns how many characters of streamed text can be emitted before more text arrives.

    That leaves out a suffix that may start one of the markers, and the white space before that
    suffix or at the end.
    """
    longest_partial = 0
    for marker in markers:
        for length in range(longest_partial + 1, len(marker)):
            if text.endswith(marker[:length]):
                longest_partial = length
    before_partial = text[: len(text) - longest_partial]
    return len(before_partial.rstrip())


class ReplySplitter(Protocol):
    """Parses a reply into reasoning and content. How the text is cut up does not change either."""

    def push(self, text: str) -> tuple[str, str]:
        """Takes more text. Returns the new (reasoning, content) that no later text can change."""

    def finish(self) -> tuple[str, str]:
        """Returns the (reasoning, content) that was still held back."""


class ReasoningSplitter:
    """Parses a reply whose reasoning is between `<think>` tags.

    Only a block that opens the reply is reasoning, or one that the prompt has left open. The white
    space around the tags is dropped. A reply that is `continued` starts in the middle of that part.
    """

    def __init__(self, prompt_tail: str, continued: ReplyPart | None = None) -> None:
        self._state: Literal["start", "reasoning", "content"]
        self._state = continued or ("reasoning" if opens_reasoning(prompt_tail) else "start")
        self._held_text = ""
        self._held_space: list[str] = []  # This follows the held text, and is not searched.
        # This is true from a tag until the first character that is not white space.
        self._after_tag = prompt_tail.rstrip().endswith((THINK_OPEN, THINK_CLOSE))

    @property
    def part(self) -> ReplyPart | None:
        """Gives the part in which the text so far ends, or None while its start may be either."""
        return None if self._state == "start" else self._state

    def push(self, text: str) -> tuple[str, str]:
        """Takes more text. Returns the new (reasoning, content) that no later text can change."""
        if self._state != "content" and text.isspace() and self._held_text[-1:].isspace():
            self._held_space.append(text)
            return "", ""
        self._hold(text)
        reasoning = ""
        content = ""
        # Each step may move on to the next state, so one text can pass through all three.
        if self._state == "start":
            self._parse_start()
        if self._state == "reasoning":
            reasoning = self._parse_reasoning()
        if self._state == "content":
            content = self._take(len(self._held_text))
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        """Returns the (reasoning, content) that was still held back."""
        self._hold("")
        rest = self._take(len(self._held_text))
        if self._state == "reasoning":
            return rest.rstrip(), ""
        return "", rest

    def end_reasoning(self) -> tuple[str, str]:
        """Returns what `finish` does, and takes any later text as content."""
        held = self.finish()
        self._state = "content"
        return held

    def _hold(self, text: str) -> None:
        self._held_text += "".join(self._held_space) + text
        self._held_space.clear()

    def _parse_start(self) -> None:
        """Leaves the start state as soon as it is clear whether the reply opens with the tag."""
        text = self._held_text.lstrip()
        if text.startswith(THINK_OPEN):
            self._state = "reasoning"
            self._held_text = text.removeprefix(THINK_OPEN)
            self._after_tag = True
        elif not THINK_OPEN.startswith(text):
            self._state = "content"

    def _parse_reasoning(self) -> str:
        before_tag, tag, after_tag = self._held_text.partition(THINK_CLOSE)
        if not tag:
            return self._take(certain_length(before_tag, [THINK_CLOSE]))

        reasoning = self._take(len(before_tag)).rstrip()
        self._state = "content"
        self._held_text = after_tag
        self._after_tag = True
        return reasoning

    def _take(self, length: int) -> str:
        """Removes the start of the held text. Returns it, less white space that follows a tag."""
        text = self._held_text[:length]
        self._held_text = self._held_text[length:]
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
