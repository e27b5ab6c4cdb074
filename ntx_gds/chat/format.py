"""A chat format tells how a model lays out its replies: whether it reasons, and where."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from ntx_gds.chat.harmony import (
    CHANNEL,
    END,
    MESSAGE,
    START,
    HarmonySplitter,
    HarmonyStream,
    TaggedHarmonyStream,
)
from ntx_gds.chat.reasoning import (
    REASONING_VARIABLES,
    THINK_CLOSE,
    THINK_OPEN,
    ReasoningBudget,
    ReasoningSplitter,
    ReplyPart,
    ReplySplitter,
    opens_reasoning,
)
from ntx_gds.chat.reasoning_stream import ReasoningStream
from ntx_gds.chat.template import ChatTemplate, JsonObjects
from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

_HARMONY_EFFORTS = ("low", "medium", "high")
_NEAREST_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# This much of a prompt's end shows whether the template has opened the reasoning.
_PROMPT_TAIL_TOKENS = 16


class TextPrompt(NamedTuple):
    """Holds a prompt's token ids, and what is needed to show the reply as a single text."""

    tokens: list[int]
    tokenizer: Tokenizer
    stream: TextStreamFactory = Detokenizer

    @classmethod
    def raw(cls, tokenizer: Tokenizer, text: str, limit: ContextLimit | None = None) -> Self:
        """Encodes the text as it is, without a chat template."""
        return cls(tokenizer.encode_prompt(text, limit=limit), tokenizer)


class ChatFormat:
    """Infers a model's reasoning format from its chat template, and makes the parsers for it.

    Requests must decode with this object's `tokenizer`, which shows the reasoning tags even where
    they are control tokens.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer.with_visible_tokens([THINK_OPEN, THINK_CLOSE])
        self._plain_tokenizer = tokenizer
        has_reasoning_tags = THINK_OPEN in template.source or THINK_CLOSE in template.source
        self.has_reasoning = template.uses_harmony or has_reasoning_tags
        self._effort_switches = [
            name
            for name, pattern in REASONING_VARIABLES.items()
            if re.search(pattern, template.source)
        ]

    def effort_variables(
        self, effort: str | None, option: str = "reasoning_effort"
    ) -> dict[str, Any]:
        """Translates OpenAI's `reasoning_effort` into the variables that the template reads.

        `option` is the user's name for the setting, which an error quotes.
        """
        if effort is None:
            return {}
        if self.template.uses_harmony and effort not in _HARMONY_EFFORTS:
            raise _unsupported_effort(option, effort, "Use low, medium or high.")
        if not self._effort_switches and (effort != "none" or self.has_reasoning):
            raise _unsupported_effort(option, effort, "Remove it.")
        return self._set_switches(effort)

    def nearest_effort_variables(self, effort: str | None) -> dict[str, Any]:
        """Translates an effort as well as the template allows, since agents send one to any model.

        The effort `auto` turns reasoning on, and leaves its level to the template.
        """
        if effort is None:
            return {}
        if self.template.uses_harmony and effort != "auto":
            return self.effort_variables(_NEAREST_HARMONY_EFFORTS.get(effort, effort))
        return self._set_switches(effort)

    def reasoning_budget(
        self, max_tokens: int | None, effort: str | None, *, calls: bool
    ) -> ReasoningBudget | None:
        """Returns the budget for a reply's reasoning, or None if there is no limit.

        The effort `none` is a budget of 0 for a model that no variable stops from reasoning.
        `calls` tells whether the reply may hold tool calls.
        """
        if effort == "none" and (self.template.uses_harmony or not self._effort_switches):
            max_tokens = 0
        if max_tokens is None:
            return None
        closing_ids = self.tokenizer.encode(self._reasoning_end(calls=calls), add_bos=False)
        return ReasoningBudget(max_tokens, closing_ids)

    def stream(
        self, prompt: Sequence[int], *, calls: bool = False, continued: ReplyPart | None = None
    ) -> TextStreamFactory:
        """Returns the factory of the detokenizer whose text `splitter` expects.

        `calls` tells whether the reply may hold tool calls.
        """
        if self.template.uses_harmony:
            return partial(HarmonyStream, calls=calls, continued=continued)
        return self._reasoning_stream(prompt, continued)

    def splitter(self, prompt: Sequence[int], continued: ReplyPart | None = None) -> ReplySplitter:
        """Returns a parser that separates reasoning from content in the reply to this prompt."""
        if self.template.uses_harmony:
            return HarmonySplitter(continued)
        return ReasoningSplitter(self._prompt_tail(prompt), continued)

    def text_prompt(
        self,
        messages: JsonObjects,
        variables: dict[str, Any],
        *,
        direct: bool,
        limit: ContextLimit | None = None,
    ) -> TextPrompt:
        """Renders a prompt whose reply is a single text, with any reasoning between both tags.

        With `direct`, the prompt leads past the reasoning, so the reply starts with the answer.
        """
        prompt = self.template.render_escaped(messages, None, variables)
        if direct:
            prompt += self._skip_reasoning(prompt)
        tokens = self.tokenizer.encode_with_breaks(prompt, limit)
        if direct:
            return TextPrompt(tokens, self._plain_tokenizer)

        stream: TextStreamFactory
        if self.template.uses_harmony:
            stream = TaggedHarmonyStream
        elif opens_reasoning(prompt):
            opening_tag = prompt[prompt.rindex(THINK_OPEN) :]
            stream = self._reasoning_stream(tokens, prefix=opening_tag)
        else:
            stream = self._reasoning_stream(tokens)
        return TextPrompt(tokens, self.tokenizer, stream)

    def _set_switches(self, effort: str) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for name in self._effort_switches:
            if name != "reasoning_effort":
                variables[name] = effort != "none"
            elif effort != "auto":
                variables[name] = effort
        return variables

    def _reasoning_stream(
        self, prompt: Sequence[int], continued: ReplyPart | None = None, prefix: str = ""
    ) -> TextStreamFactory:
        make_splitter = partial(ReasoningSplitter, self._prompt_tail(prompt), continued)
        return partial(ReasoningStream, make_splitter=make_splitter, prefix=prefix)

    def _prompt_tail(self, prompt: Sequence[int]) -> str:
        # A control token decodes to nothing. The bar keeps it from passing for white space.
        pieces = [self.tokenizer.piece(token) or b"|" for token in prompt[-_PROMPT_TAIL_TOKENS:]]
        return b"".join(pieces).decode(errors="replace")

    def _reasoning_end(self, *, calls: bool) -> str:
        """Returns the text with which the model itself would end its reasoning."""
        if self.template.uses_harmony:
            next_message = f"{END}{START}assistant"
            return next_message if calls else f"{next_message}{CHANNEL}final{MESSAGE}"
        ends_line_first = f"\\n{THINK_CLOSE}" in self.template.source
        return f"\n{THINK_CLOSE}" if ends_line_first else THINK_CLOSE

    def _skip_reasoning(self, prompt: str) -> str:
        """Returns the text to append to the prompt so that the answer comes next."""
        if self.template.uses_harmony:
            return f"{CHANNEL}final{MESSAGE}"
        if not opens_reasoning(prompt):
            return ""
        return f"\n{THINK_CLOSE}\n\n" if prompt.endswith("\n") else THINK_CLOSE


def _unsupported_effort(option: str, effort: str, remedy: str) -> NtxError:
    return NtxError(
        f"{option} {effort!r:.40} is not supported by this model's chat template. {remedy}"
    )
