"""A chat format tells how a model lays out its replies: whether it reasons, and where."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from ntx_gds.chat.efforts import Efforts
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
    THINK_TAGS,
    ReasoningBudget,
    ReasoningSplitter,
    ReplyPart,
    ReplySplitter,
)
from ntx_gds.chat.reasoning_stream import ReasoningStream, ThinkTaggedStream
from ntx_gds.chat.template import ChatTemplate, JsonObjects
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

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
        self._tags = template.reasoning_tags
        self.tokenizer = tokenizer.with_visible_tokens(self._tags.tokens)
        self._plain_tokenizer = tokenizer
        self.efforts = Efforts(template)

    def reasoning_budget(
        self, max_tokens: int | None, effort: str | None, *, calls: bool
    ) -> ReasoningBudget | None:
        """Returns the budget for a reply's reasoning, or None if there is no limit.

        The effort `none` is a budget of 0 for a model that no variable stops from reasoning.
        `calls` tells whether the reply may hold tool calls.
        """
        if effort == "none" and not self.efforts.can_turn_off:
            max_tokens = 0
        if max_tokens is None:
            return None
        closing_ids = self.tokenizer.encode(self._reasoning_end(calls=calls), add_bos=False)
        return ReasoningBudget(max_tokens, closing_ids)

    def stream(
        self,
        prompt: Sequence[int],
        *,
        calls: bool = False,
        continued: ReplyPart | None = None,
        is_structured: bool = False,
    ) -> TextStreamFactory:
        """Returns the factory of the detokenizer whose text `splitter` expects.

        `calls` tells whether the reply may hold tool calls, and `is_structured` whether a grammar
        leaves it no free text.
        """
        if self.template.uses_harmony:
            return partial(HarmonyStream, calls=calls, continued=continued)
        make_splitter = self._splitter_factory(prompt, continued)
        return partial(ReasoningStream, make_splitter=make_splitter, is_structured=is_structured)

    def splitter(self, prompt: Sequence[int], continued: ReplyPart | None = None) -> ReplySplitter:
        """Returns a parser that separates reasoning from content in the reply to this prompt."""
        if self.template.uses_harmony:
            return HarmonySplitter(continued)
        return self._splitter_factory(prompt, continued)()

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

        make_splitter = self._splitter_factory(tokens)
        stream: TextStreamFactory
        if self.template.uses_harmony:
            stream = TaggedHarmonyStream
        elif self._tags != THINK_TAGS:
            stream = partial(ThinkTaggedStream, make_splitter=make_splitter)
        elif self._tags.is_open_after(prompt):
            opening_tag = prompt[prompt.rindex(self._tags.opening) :]
            stream = partial(ReasoningStream, make_splitter=make_splitter, prefix=opening_tag)
        else:
            stream = partial(ReasoningStream, make_splitter=make_splitter)
        return TextPrompt(tokens, self.tokenizer, stream)

    def _splitter_factory(
        self, prompt: Sequence[int], continued: ReplyPart | None = None
    ) -> Callable[[], ReasoningSplitter]:
        return partial(ReasoningSplitter, self._prompt_tail(prompt), continued, self._tags)

    def _prompt_tail(self, prompt: Sequence[int]) -> str:
        # A control token decodes to nothing. The bar keeps it from passing for white space.
        pieces = [self.tokenizer.piece(token) or b"|" for token in prompt[-_PROMPT_TAIL_TOKENS:]]
        return b"".join(pieces).decode(errors="replace")

    def _reasoning_end(self, *, calls: bool) -> str:
        """Returns the text with which the model itself would end its reasoning."""
        if self.template.uses_harmony:
            next_message = f"{END}{START}assistant"
            return next_message if calls else f"{next_message}{CHANNEL}final{MESSAGE}"
        closing = self._tags.closing
        ends_line_first = f"\\n{closing}" in self.template.source
        return f"\n{closing}" if ends_line_first else closing

    def _skip_reasoning(self, prompt: str) -> str:
        """Returns the text to append to the prompt so that the answer comes next."""
        if self.template.uses_harmony:
            return f"{CHANNEL}final{MESSAGE}"
        if not self._tags.is_open_after(prompt):
            return ""
        closing = self._tags.closing
        return f"\n{closing}\n\n" if prompt.endswith("\n") else closing
