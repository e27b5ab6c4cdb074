"""Parses Harmony, the chat format of gpt-oss.

A reply is several messages, each with a header that names its channel:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Headers are recognised by their token ids. So a message may quote a marker, and no stop string
matches in a header. None matches in reasoning either.
"""

import re
from collections.abc import Iterator, Sequence

from ntx_gds.chat.reasoning import THINK_CLOSE, THINK_OPEN, ReplyPart
from ntx_gds.tokenizer.detokenizer import Detokenizer
from ntx_gds.tokenizer.tokenizer import Tokenizer

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
FUNCTIONS = "functions."  # The recipient of a tool call starts with this.

# A label says what the text after it is. Labels are lone surrogates, which no decoded text holds.
REASONING = "\ud801"
CONTENT = "\ud802"
NAME = "\ud803"  # The text is a message's recipient, which may be a function.
ARGUMENTS = "\ud804"

_PART_LABELS: dict[ReplyPart, str] = {"reasoning": REASONING, "content": CONTENT}
LABELS = REASONING + CONTENT + NAME + ARGUMENTS
_LABEL = re.compile(f"([{LABELS}])")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
# The model sometimes leaves out the `to=`, or the space before it.
_RECIPIENT = re.compile(rf"(?:to=\s?|(?={re.escape(FUNCTIONS)}))([^\s<]+)")
# Before its first marker, a header can hold only a recipient, or the start of one.
_HEADER_START = re.compile(r"\s*(?:t|to|to=\S*\s*)?")
_MAX_HEADER_CHARS = 300
MESSAGE_SEPARATOR = "\n\n"


def uses_harmony(template_source: str, tokenizer: Tokenizer) -> bool:
    """Tells whether the template writes channels, and the vocabulary has the markers for them."""
    special_ids = tokenizer.vocabulary.special_ids
    has_markers = all(marker in special_ids for marker in (START, CHANNEL, MESSAGE, END))
    return CHANNEL in template_source and has_markers


class HarmonyStream:
    """Detokenizes a Harmony reply, and writes a label in place of each header.

    Text that turns out to be no header is content. A message with a recipient is reasoning unless
    `calls` is set. A reply that is `continued` starts in the body of a message.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        calls: bool = False,
        continued: ReplyPart | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._parses_tool_calls = calls
        special_ids = tokenizer.vocabulary.special_ids
        self._markers = {special_ids[marker]: marker for marker in MARKERS if marker in special_ids}
        self._body = Detokenizer(tokenizer, stops)
        self._header_ids: list[int] | None = []  # This is None inside a message's body.
        self._labels: list[str] = []  # Each message so far has its label here.
        if continued:
            self._start_message(_PART_LABELS[continued])

    @property
    def stop_string(self) -> str | None:
        """Gives the stop string that has ended the text, if one has."""
        return self._body.stop_string

    @property
    def is_reasoning(self) -> bool:
        return self._header_ids is None and self._labels[-1] == REASONING

    @property
    def is_at_character_end(self) -> bool:
        return self._body.is_at_character_end

    def push(self, token: int) -> str:
        """Takes the next token. Returns the new text and labels that no later token can change."""
        marker = self._markers.get(token)
        if self._header_ids is None:
            if self.stop_string or marker not in (END, START, CHANNEL):
                return self._body.push(token)
            self._header_ids = [token]
            return self._body.finish()

        if marker == MESSAGE:
            label, recipient = self._parse_header(self._header_ids)
            return self._start_message(label, recipient)

        if self._decode([token]).lstrip().startswith("{"):  # The model may skip the last marker.
            label, recipient = self._parse_header(self._header_ids)
            if recipient:
                return self._start_message(label, recipient) + self._body.push(token)

        self._header_ids.append(token)
        if self._may_be_header(self._header_ids):
            return ""

        content_ids = [token_id for token_id in self._header_ids if token_id not in self._markers]
        text = self._start_message(CONTENT)
        for token_id in content_ids:
            text += self._body.push(token_id)
        return text

    def finish(self) -> str:
        """Returns the text that was still held back. Of a header, only a recipient is kept."""
        _, recipient = self._parse_header(self._header_ids or [])
        return NAME + recipient if recipient else self._body.finish()

    def _may_be_header(self, token_ids: list[int]) -> bool:
        text = self._decode(token_ids)
        if len(text) > _MAX_HEADER_CHARS:
            return False
        has_marker = any(token_id in self._markers for token_id in token_ids)
        return has_marker or _HEADER_START.fullmatch(text) is not None

    def _parse_header(self, token_ids: list[int]) -> tuple[str, str]:
        """Returns the label for the message, and the recipient of what may be a call."""
        header = self._decode(token_ids)
        recipients = [name for name in _RECIPIENT.findall(header) if name != "assistant"]
        if recipients:
            return (ARGUMENTS, recipients[0]) if self._parses_tool_calls else (REASONING, "")

        # The model sometimes writes two channels. The last one counts.
        channels = _CHANNEL_NAME.findall(header)
        if channels and channels[-1] == "analysis":
            return REASONING, ""
        return CONTENT, ""

    def _start_message(self, label: str, recipient: str = "") -> str:
        text = self._header_text(label, recipient)
        self._header_ids = None
        self._body = Detokenizer(self._tokenizer, () if label == REASONING else self._stops)
        self._labels.append(label)
        return text

    def _header_text(self, label: str, recipient: str) -> str:
        """Returns what is written in place of the next message's header."""
        if recipient:
            return NAME + recipient + label
        if label in self._labels:
            return label + MESSAGE_SEPARATOR
        return label

    def _decode(self, token_ids: list[int]) -> str:
        return b"".join(map(self._tokenizer.piece, token_ids)).decode(errors="replace")


class TaggedHarmonyStream(HarmonyStream):
    """Detokenizes a Harmony reply to plain text, with its reasoning between `<think>` tags."""

    def _header_text(self, label: str, recipient: str) -> str:
        separator = MESSAGE_SEPARATOR if self._labels else ""
        was_reasoning = self._labels[-1:] == [REASONING]
        is_reasoning = label == REASONING
        if is_reasoning and not was_reasoning:
            return f"{separator}{THINK_OPEN}\n"
        if was_reasoning and not is_reasoning:
            return f"\n{THINK_CLOSE}{separator}"
        return separator


class HarmonySplitter:
    """Separates reasoning from content by the labels in a `HarmonyStream`'s text."""

    def __init__(self, continued: ReplyPart | None = None) -> None:
        self._label = _PART_LABELS[continued or "content"]

    def parts(self, text: str) -> Iterator[tuple[str, str]]:
        """Yields (label, text) for each run of text. The last label holds into the next call."""
        for part in _LABEL.split(text):
            if _LABEL.fullmatch(part):
                self._label = part
            elif part:
                yield self._label, part

    def push(self, text: str) -> tuple[str, str]:
        """Takes more text. Returns the (reasoning, content) in it, and drops tool calls."""
        reasoning = ""
        content = ""
        for label, part in self.parts(text):
            if label == REASONING:
                reasoning += part
            elif label == CONTENT:
                content += part
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        """Returns empty texts, because this splitter holds nothing back."""
        return "", ""
