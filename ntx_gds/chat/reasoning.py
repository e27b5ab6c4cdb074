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


class ReasoningTags(NamedTuple):
    """Holds the text with which a family of models opens and closes its reasoning."""

    opening: str
    closing: str
    after_opening: str = ""  # The model always writes this white space next.

    @property
    def tokens(self) -> tuple[str, str]:
        """Gives the special tokens in the tags. Gemma 4's first has a channel's name after it."""
        return self.opening.removesuffix("thought"), self.closing

    def is_open_after(self, prompt: str) -> bool:
        """Tells whether the prompt ends with the opening tag, so the reply starts as reasoning."""
        return prompt.rstrip().endswith(self.opening)

    def is_closed_after(self, prompt: str) -> bool:
        """Tells whether the prompt ends with the closing tag, so the reply is only the answer."""
        return prompt.rstrip().endswith(self.closing)


THINK_TAGS = ReasoningTags(THINK_OPEN, THINK_CLOSE)
MISTRAL_TAGS = ReasoningTags("[THINK]", "[/THINK]")
GEMMA_TAGS = ReasoningTags("<|channel>thought", "<channel|>", after_opening="\n")


def detect_reasoning_tags(source: str) -> ReasoningTags:
    """Returns the tags that a template has. A model may write `<think>` even if it has none."""
    for tags in (GEMMA_TAGS, MISTRAL_TAGS):
        if all(token in source for token in tags.tokens):
            return tags
    return THINK_TAGS


class ReasoningBudget(NamedTuple):
    """Once the reasoning has `max_tokens` tokens, the model is made to write `closing_ids`."""

    max_tokens: int
    closing_ids: Sequence[int]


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
    """Parses a reply whose reasoning is between two tags.

    Only a block that opens the reply is reasoning, or one that the prompt has left open. The white
    space around the tags is dropped. A reply that is `continued` starts in the middle of that part.
    """

    def __init__(
        self, prompt_tail: str, continued: ReplyPart | None = None, tags: ReasoningTags = THINK_TAGS
    ) -> None:
        self.tags = tags
        self._state: Literal["start", "reasoning", "content"]
        self._state = continued or ("reasoning" if tags.is_open_after(prompt_tail) else "start")
        self._held_text = ""
        self._held_space: list[str] = []  # This follows the held text, and is not searched.
        # This is true from a tag until the first character that is not white space.
        self._after_tag = tags.is_open_after(prompt_tail) or tags.is_closed_after(prompt_tail)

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
        if text.startswith(self.tags.opening):
            self._state = "reasoning"
            self._held_text = text.removeprefix(self.tags.opening)
            self._after_tag = True
        elif not self.tags.opening.startswith(text):
            self._state = "content"

    def _parse_reasoning(self) -> str:
        before_tag, tag, after_tag = self._held_text.partition(self.tags.closing)
        if not tag:
            return self._take(certain_length(before_tag, [self.tags.closing]))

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


def split_tagged_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning and the content of a whole reply, as `LLM.chat` gives it."""
    splitter = ReasoningSplitter("")
    reasoning, content = splitter.push(text)
    last_reasoning, last_content = splitter.finish()
    return reasoning + last_reasoning, content + last_content
