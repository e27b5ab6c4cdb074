"""How a model sets out its replies, as far as its template tells: whether and where it reasons."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from ntx_gds.chat.harmony import (
    CHANNEL,
    MESSAGE,
    HarmonySplitter,
    HarmonyStream,
    TaggedHarmonyStream,
)
from ntx_gds.chat.reasoning import CLOSE, OPEN, ReasoningSplitter, Splitter, opens_reasoning
from ntx_gds.chat.template import ChatTemplate, Objects
from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

_CHANNEL_EFFORTS = ("low", "medium", "high")
_THINKING_SWITCH = re.compile(r"(?<![\w.])thinking is (?:not )?defined")  # DeepSeek V3.1's
_TAIL_TOKENS = 16  # of a prompt: enough to see whether the template has opened the reasoning


class TextPrompt(NamedTuple):
    """What a generation needs when its answer is shown as one text."""

    tokens: list[int]
    tokenizer: Tokenizer
    stream: TextStreamFactory = Detokenizer

    @classmethod
    def raw(cls, tokenizer: Tokenizer, text: str) -> Self:
        return cls(tokenizer.encode(text), tokenizer)


class ChatFormat:
    """Generations take `tokenizer`, which shows the reasoning's tags even where they are control tokens."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self._plain, self.tokenizer = (
            template,
            tokenizer,
            tokenizer.showing([OPEN, CLOSE]),
        )
        self.reasons = template.channels or OPEN in template.source or CLOSE in template.source

    def effort_variables(
        self, effort: str | None, option: str = "reasoning_effort"
    ) -> dict[str, Any]:
        """What the template reads in place of OpenAI's `reasoning_effort`."""
        source = self.template.source
        if effort is None:
            return {}
        if self.template.channels and effort not in _CHANNEL_EFFORTS:
            raise _unsupported(option, effort, "Use low, medium or high.")
        if "reasoning_effort" in source:
            return {"reasoning_effort": effort}
        if "enable_thinking" in source:
            return {"enable_thinking": effort != "none"}
        if _THINKING_SWITCH.search(source):
            return {"thinking": effort != "none"}
        if effort == "none" and not self.reasons:
            return {}
        raise _unsupported(option, effort, "Remove it.")

    def stream(self, *, calls: bool = False) -> TextStreamFactory:
        """For text that goes on to a `splitter`."""
        return partial(HarmonyStream, calls=calls) if self.template.channels else Detokenizer

    def splitter(self, prompt: Sequence[int]) -> Splitter:
        if self.template.channels:
            return HarmonySplitter()
        pieces = (
            self.tokenizer.piece(token) or b"|" for token in prompt[-_TAIL_TOKENS:]
        )  # a control token is no space
        return ReasoningSplitter(b"".join(pieces).decode(errors="replace"))

    def text_prompt(
        self, messages: Objects, variables: dict[str, Any], *, direct: bool
    ) -> TextPrompt:
        """The answer has any reasoning between both its tags. A `direct` prompt leads past the reasoning."""
        prompt, encode = (
            self.template.guarded(messages, None, variables),
            self.tokenizer.encode_with_breaks,
        )
        if direct:
            return TextPrompt(encode(prompt + self._past_reasoning(prompt)), self._plain)
        lead = prompt[prompt.rindex(OPEN) :] if opens_reasoning(prompt) else ""
        stream = TaggedHarmonyStream if self.template.channels else partial(Detokenizer, lead=lead)
        return TextPrompt(encode(prompt), self.tokenizer, stream)

    def _past_reasoning(self, prompt: str) -> str:
        if self.template.channels:
            return f"{CHANNEL}final{MESSAGE}"
        if not opens_reasoning(prompt):
            return ""
        return f"\n{CLOSE}\n\n" if prompt.endswith("\n") else CLOSE


def _unsupported(option: str, effort: str, remedy: str) -> NtxError:
    return NtxError(
        f"{option} {effort!r:.40} is not supported by this model's chat template. {remedy}"
    )
