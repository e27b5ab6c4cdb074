"""Harmony, gpt-oss's format, in which an answer is several messages, each with a header that names its channel.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Headers are found by their tokens. So a message may quote a marker, and no stop string matches in a header.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ntx_gds.chat.reasoning import CLOSE, OPEN, ReasoningSplitter
from ntx_gds.tokenizer.detokenizer import Detokenizer
from ntx_gds.tokenizer.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKERS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
FUNCTIONS = "functions."
# Each says what the text after it is. They are lone surrogates, which decoded text cannot hold.
REASONING, CONTENT, NAME, ARGUMENTS = "\ud801\ud802\ud803\ud804"

_LABEL = re.compile(f"([{REASONING}-{ARGUMENTS}])")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_START = re.compile(r"\s*(?:t|to|to=\S*\s*)?")  # what may precede the first marker
_MAX_HEADER_CHARS = 300


def uses_harmony(source: str, tokenizer: Tokenizer) -> bool:
    return CHANNEL in source and tokenizer.vocabulary.special_ids.keys() >= {
        START,
        CHANNEL,
        MESSAGE,
        END,
    }


def with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """An earlier message as Harmony's templates take it: reasoning in `thinking`, and beside a call no content."""
    reasoning, content = message.get("reasoning_content"), message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, str):
        return message
    splitter = ReasoningSplitter("")
    tagged, content = map("".join, zip(splitter.push(content), splitter.finish(), strict=True))
    thoughts = [message.get("thinking") or reasoning or tagged]
    if message.get("tool_calls"):
        thoughts, content = [*thoughts, content], ""
    thinking = "\n\n".join(str(thought) for thought in thoughts if thought)
    return message | {"content": content} | ({"thinking": thinking} if thinking else {})


class HarmonyStream:
    """A `Stream` that writes a label in place of each header. Text that turns out to be no header is content."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), *, calls: bool = False
    ) -> None:
        """Without `calls`, a message to a function is reasoning, as one to a built-in tool always is."""
        self._tokenizer, self._stops, self._calls = tokenizer, stops, calls
        ids = tokenizer.vocabulary.special_ids
        self._markers = {ids[marker]: marker for marker in MARKERS if marker in ids}
        self._body = Detokenizer(tokenizer, stops)
        self._header: list[int] | None = []  # None inside a message
        self._kinds: list[str] = []  # of the messages so far

    @property
    def stopped(self) -> bool:
        return self._body.stopped

    def push(self, token: int) -> str:
        marker = self._markers.get(token)
        if self._header is None:
            if self.stopped or marker not in (END, START, CHANNEL):
                return self._body.push(token)
            self._header = [token]
            return self._body.finish()
        if marker == MESSAGE:
            return self._open(*self._read(self._header))
        self._header.append(token)
        if self._may_be_header(self._header):
            return ""
        text = [each for each in self._header if each not in self._markers]
        return self._open(CONTENT) + "".join(map(self._body.push, text))

    def finish(self) -> str:
        return self._body.finish()

    def _may_be_header(self, tokens: list[int]) -> bool:
        text = self._text(tokens)
        marked = any(token in self._markers for token in tokens)
        return len(text) <= _MAX_HEADER_CHARS and (marked or bool(_HEADER_START.fullmatch(text)))

    def _read(self, header: list[int]) -> tuple[str, str]:
        """The kind of message, and the function that it calls. The model sometimes writes two channels."""
        text = self._text(header)
        recipient = next((name for name in _RECIPIENT.findall(text) if name != "assistant"), "")
        if (
            self._calls
            and recipient.startswith(FUNCTIONS)
            and (name := recipient.removeprefix(FUNCTIONS))
        ):
            return ARGUMENTS, name
        return REASONING if recipient or _CHANNEL_NAME.findall(text)[-1:] == [
            "analysis"
        ] else CONTENT, ""

    def _open(self, kind: str, name: str = "") -> str:
        label = self._label(kind, name)
        self._header, self._body = None, Detokenizer(self._tokenizer, self._stops)
        self._kinds.append(kind)
        return label

    def _label(self, kind: str, name: str) -> str:
        return NAME + name + kind if name else kind + "\n\n" * (kind in self._kinds)

    def _text(self, tokens: list[int]) -> str:
        return b"".join(map(self._tokenizer.piece, tokens)).decode(errors="replace")


class TaggedHarmonyStream(HarmonyStream):
    """Plain text, with the reasoning between the tags that other models write."""

    def _label(self, kind: str, name: str) -> str:
        was_reasoning = self._kinds[-1:] == [REASONING]
        gap = "\n\n" * bool(self._kinds)
        if was_reasoning == (kind == REASONING):
            return gap
        return f"\n{CLOSE}{gap}" if was_reasoning else f"{gap}{OPEN}\n"


class HarmonySplitter:
    """A `Splitter` for a `ChannelStream`'s text."""

    def __init__(self) -> None:
        self._kind = CONTENT

    def parts(self, text: str) -> Iterator[tuple[str, str]]:
        """Each run of text, after its label."""
        for part in _LABEL.split(text):
            if _LABEL.fullmatch(part):
                self._kind = part
            elif part:
                yield self._kind, part

    def push(self, text: str) -> tuple[str, str]:
        parts = list(self.parts(text))
        reasoning, content = (
            "".join(part for kind, part in parts if kind == each) for each in (REASONING, CONTENT)
        )
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        return "", ""
