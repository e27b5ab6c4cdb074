"""This module renders a chat request with the model's chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ntx_gds.chat.escaper import EscapedText
from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.harmony import CHANNEL, MESSAGE
from ntx_gds.chat.reasoning import ReplyPart
from ntx_gds.chat.template import RESERVED_VARIABLES, JsonObjects, TemplateError
from ntx_gds.errors import NtxError
from ntx_gds.protocol.answers.grammar import ReasoningMode
from ntx_gds.protocol.errors import RequestError, unsupported_error
from ntx_gds.protocol.prompt.continuation import (
    check_free_to_continue,
    continuation_error,
    continued_message,
    continued_part,
)
from ntx_gds.protocol.prompt.message_order import fit_messages
from ntx_gds.protocol.prompt.template_messages import to_template_messages, to_template_tools
from ntx_gds.protocol.prompt.template_traits import TemplateTraits
from ntx_gds.protocol.prompt.tool_listing import PLAIN_TOOL, ToolListing
from ntx_gds.protocol.prompt.tool_messages import adapt_past_calls, adapt_tools
from ntx_gds.protocol.prompt.tool_results import pair_results
from ntx_gds.protocol.request import ChatRequest, Function, Message
from ntx_gds.protocol.tools.formats import detect_format
from ntx_gds.protocol.tools.tool_choice import make_tool_config

_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hello"}


class ChatRenderer:
    """Renders chat requests, and works around what one chat template cannot do.

    `tool_format` is None if the template has no tool-call format that is known.
    """

    def __init__(self, chat_format: ChatFormat) -> None:
        self._chat_format = chat_format
        self._template = chat_format.template
        self._tags = chat_format.template.reasoning_tags
        self.tool_format = detect_format(chat_format.template)
        self._tool_listing = ToolListing(self._template)
        # A template may lay out a conversation differently once it has tools.
        self._traits = TemplateTraits(partial(self._render, tools=[]))
        self._traits_with_tools = TemplateTraits(partial(self._render, tools=[PLAIN_TOOL]))

    def render(self, request: ChatRequest) -> str:
        """Returns the prompt, as text for `PromptEncoder.encode_chat`."""
        continued = continued_part(request)
        if continued:
            self._check_continuation(request, continued)
            request = replace(
                request, messages=[*request.messages[:-1], continued_message(request)]
            )
        messages = self._fit_messages(request)
        variables = self._template_variables(request)
        render = partial(self._render, messages, variables=variables, continued=continued)
        try:
            if not (self.tool_format and request.offers_tools):
                return render([])
            with suppress(TemplateError):
                return render(self._tool_listing.fullest(request.tools))
            return render(self._tool_listing.writable(request.tools))
        except TemplateError as error:
            raise RequestError(
                f"The model's chat template {error.cause}. "
                "Change the messages, or use /v1/completions.",
                param="messages",
            ) from None

    def prepare_messages(self, request: ChatRequest) -> JsonObjects:
        """Returns the request's messages in the form that this template takes."""
        return self._to_dicts(self._fit_messages(request))

    def reasoning_mode(self, prompt: str, continued: ReplyPart | None = None) -> ReasoningMode:
        """Tells what reasoning may come between a rendered prompt and the answer proper."""
        if self._template.uses_harmony:
            return "harmony"
        if continued:
            return "open" if continued == "reasoning" else "none"
        if self._tags.is_open_after(prompt):
            return "open"
        if prompt.endswith(self._tags.closing):
            return "closed"
        # Here the template has also written the whitespace that follows the closing tag.
        if self._tags.is_closed_after(prompt):
            return "none"
        return "possible" if self._template.has_reasoning else "none"

    def _fit_messages(self, request: ChatRequest) -> list[Message]:
        """Returns the request's messages in roles and an order that the template takes."""
        has_tools = self.tool_format is not None and request.offers_tools
        traits = self._traits_with_tools if has_tools else self._traits
        has_calls = any(message.tool_calls for message in request.messages)
        if has_calls and not self.tool_format and not traits.writes_calls:
            raise RequestError(
                "The messages hold tool calls, which this model's chat template would drop. "
                "Write them as text.",
                param="messages",
            )
        return fit_messages(pair_results(request.messages), traits, continues=request.continues)

    def _to_dicts(self, messages: Sequence[Message]) -> JsonObjects:
        dicts = to_template_messages(messages)
        if self.tool_format:
            dicts = adapt_past_calls(dicts, self.tool_format, self._template)
        for message in dicts:
            if message["role"] == "assistant":
                self._adapt_answer(message)
        return dicts

    def _adapt_answer(self, message: dict[str, Any]) -> None:
        if self._needs_reasoning_field:
            message.setdefault("reasoning_content", "")
        # Harmony's templates do not look for the tags, and its messages are reshaped later.
        if isinstance(message["content"], EscapedText) or self._template.uses_harmony:
            return
        if any(token in message["content"] for token in self._tags.tokens):
            message["content"] = self._template.escape_answer(message)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Function],
        variables: Mapping[str, Any] = {},
        continued: ReplyPart | None = None,
    ) -> str:
        """Renders messages in their given order. Raises a TemplateError if the template fails."""
        dicts = self._to_dicts(messages)
        listed_tools = self._no_tools
        if self.tool_format and tools:
            tool_dicts = to_template_tools(tools)
            dicts, listed_tools = adapt_tools(dicts, tool_dicts, self.tool_format, self._template)
        if continued:
            return self._render_unfinished(dicts, listed_tools, variables, continued)
        return self._template.render_escaped(dicts, listed_tools, variables)

    def _check_continuation(self, request: ChatRequest, part: ReplyPart) -> None:
        # Harmony's grammars start at a header, so they cannot take up any part of a message.
        if part == "content" or self._template.uses_harmony:
            check_free_to_continue(request)
        if self._template.uses_harmony:
            tools = make_tool_config(request, self.tool_format)
            if tools and tools.constrained:
                raise continuation_error(
                    "this model's tool calls can be constrained only in a whole answer",
                    "Remove strict, parallel_tool_calls and tool_choice, or the last message.",
                )

    def _render_unfinished(
        self,
        messages: JsonObjects,
        tools: JsonObjects | None,
        variables: Mapping[str, Any],
        part: ReplyPart,
    ) -> str:
        """Returns the prompt up to the end of one part of the last message."""
        prompt = self._template.render_unfinished(messages, tools, variables, part)
        if prompt is not None:
            return prompt
        if part == "content":
            raise continuation_error(
                "the model's chat template does not write it", "Use /v1/completions."
            )

        # Many templates never write past reasoning, so we start a new turn with it.
        prompt = self._template.render_escaped(messages[:-1], tools, variables)
        reasoning = self._template.escape(messages[-1]["reasoning_content"])
        if self._template.uses_harmony:
            return f"{prompt}{CHANNEL}analysis{MESSAGE}{reasoning}"
        if self._tags.is_open_after(prompt):
            return prompt + reasoning
        if self._tags.is_closed_after(prompt):
            raise continuation_error(
                "it has only reasoning, which is switched off", "Switch reasoning on."
            )
        return prompt + self._tags.opening + self._tags.after_opening + reasoning

    @cached_property
    def _no_tools(self) -> JsonObjects | None:
        """Gives the `tools` of a request that has none. Templates for tool use need a list."""
        return None if self._takes([_QUESTION], None) else []

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Tells whether an assistant's message must have the field even if it is empty."""
        if self._takes([_QUESTION, _ANSWER, _QUESTION], self._no_tools):
            return False
        answer = _ANSWER | {"reasoning_content": ""}
        return self._takes([_QUESTION, answer, _QUESTION], self._no_tools)

    def _takes(self, messages: JsonObjects, tools: JsonObjects | None) -> bool:
        try:
            self._template.render(messages, tools)
        except TemplateError:
            return False
        return True

    def _template_variables(self, request: ChatRequest) -> dict[str, Any]:
        reserved = RESERVED_VARIABLES & request.template_variables.keys()
        if reserved:
            param = f"chat_template_kwargs.{min(reserved)}"
            raise unsupported_error(param, "The server sets it, so remove it.")
        try:
            effort_variables = self._chat_format.efforts.nearest_variables(request.reasoning_effort)
        except NtxError as error:
            raise RequestError(
                str(error), param="reasoning_effort", code="unsupported_parameter"
            ) from None
        return {**effort_variables, **request.template_variables}
