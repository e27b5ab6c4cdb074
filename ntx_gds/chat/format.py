"""A chat format tells how a model lays out its replies: whether it reasons, and where."""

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
from ntx_gds.chat.reasoning import (
    THINK_CLOSE,
    THINK_OPEN,
    ReasoningSplitter,
    ReplyPart,
    ReplySplitter,
    opens_reasoning,
)
from ntx_gds.chat.template import ChatTemplate, JsonObjects
from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

_HARMONY_EFFORTS = ("low", "medium", "high")
# DeepSeek V3.1's template switches reasoning on with a variable called `thinking`.
_THINKING_SWITCH = re.compile(r"(?<![\w.])thinking is (?:not )?defined")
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

        source = self.template.source
        wants_reasoning = effort != "none"
        if "reasoning_effort" in source:
            return {"reasoning_effort": effort}
        if "enable_thinking" in source:
            return {"enable_thinking": wants_reasoning}
        if _THINKING_SWITCH.search(source):
            return {"thinking": wants_reasoning}
        if not wants_reasoning and not self.has_reasoning:
            return {}
        raise _unsupported_effort(option, effort, "Remove it.")

    def stream(
        self, *, calls: bool = False, continued: ReplyPart | None = None
    ) -> TextStreamFactory:
        """Returns the factory of the detokenizer whose text `splitter` expects.

        `calls` tells whether the reply may hold tool calls.
        """
        if self.template.uses_harmony:
            return partial(HarmonyStream, calls=calls, continued=continued)
        return Detokenizer

    def splitter(self, prompt: Sequence[int], continued: ReplyPart | None = None) -> ReplySplitter:
        """Returns a parser that separates reasoning from content in the reply to this prompt."""
        if self.template.uses_harmony:
            return HarmonySplitter(continued)
        # A control token decodes to nothing. The bar keeps it from passing for white space.
        pieces = [self.tokenizer.piece(token) or b"|" for token in prompt[-_PROMPT_TAIL_TOKENS:]]
        prompt_tail = b"".join(pieces).decode(errors="replace")
        return ReasoningSplitter(prompt_tail, continued)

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
            stream = partial(Detokenizer, prefix=opening_tag)
        else:
            stream = Detokenizer
        return TextPrompt(tokens, self.tokenizer, stream)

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
