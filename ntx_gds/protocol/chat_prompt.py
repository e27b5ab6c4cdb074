"""This module renders a chat request with the model's chat template."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.harmony import CHANNEL, MESSAGE
from ntx_gds.chat.reasoning import THINK_CLOSE, THINK_OPEN, ReplyPart, opens_reasoning
from ntx_gds.chat.template import RESERVED_VARIABLES, JsonObjects, TemplateError
from ntx_gds.errors import NtxError
from ntx_gds.protocol.answer_grammar import ReasoningMode
from ntx_gds.protocol.continuation import (
    check_free_to_continue,
    continuation_error,
    continued_message,
    continued_part,
)
from ntx_gds.protocol.errors import RequestError, unsupported_error
from ntx_gds.protocol.request import ChatRequest
from ntx_gds.protocol.template_messages import (
    move_system_first,
    to_template_messages,
    to_template_tools,
)
from ntx_gds.protocol.tools.formats import detect_format
from ntx_gds.protocol.tools.tool_choice import make_tool_config
from ntx_gds.protocol.tools.tool_messages import adapt_past_calls, adapt_tools

_PROBE_TEXT = "A later instruction."


class ChatRenderer:
    """Renders chat requests, and works around what one chat template cannot do.

    `tool_format` is None if the template has no tool-call format that is known.
    """

    def __init__(self, chat_format: ChatFormat) -> None:
        self._chat_format = chat_format
        self._template = chat_format.template
        self.tool_format = detect_format(chat_format.template)

    def render(self, request: ChatRequest) -> str:
        """Returns the prompt, as text for `PromptEncoder.encode_chat`."""
        continued = continued_part(request)
        if continued:
            self._check_continuation(request, continued)
            request = replace(
                request, messages=[*request.messages[:-1], continued_message(request)]
            )
        messages = self.prepare_messages(request)
        tools = None
        if self.tool_format and request.offers_tools:
            given_tools = to_template_tools(request.tools)
            messages, tools = adapt_tools(messages, given_tools, self.tool_format, self._template)
        variables = self._template_variables(request)
        try:
            if continued:
                return self._render_unfinished(messages, tools, variables, continued)
            return self._template.render_escaped(messages, tools, variables)
        except TemplateError as error:
            raise RequestError(
                f"The model's chat template {error.cause}. "
                "Change the messages, or use /v1/completions.",
                param="messages",
            ) from None

    def prepare_messages(self, request: ChatRequest) -> JsonObjects:
        """Returns the request's messages in the form that this template takes."""
        messages = to_template_messages(request.messages)
        has_late_system_message = any(message["role"] == "system" for message in messages[1:])
        if has_late_system_message and not self._keeps_late_system_message:
            messages = move_system_first(messages)
        if self.tool_format:
            return adapt_past_calls(messages, self.tool_format, self._template)

        has_tool_calls = any("tool_calls" in message for message in messages)
        if has_tool_calls and "tool_calls" not in self._template.source:
            raise RequestError(
                "The messages hold tool calls, which this model's chat template would drop. "
                "Write them as text.",
                param="messages",
            )
        return messages

    def reasoning_mode(self, prompt: str, continued: ReplyPart | None = None) -> ReasoningMode:
        """Tells what reasoning may come between a rendered prompt and the answer proper."""
        if self._template.uses_harmony:
            return "harmony"
        if continued:
            return "open" if continued == "reasoning" else "none"
        if opens_reasoning(prompt):
            return "open"
        if prompt.endswith(THINK_CLOSE):
            return "closed"
        # Here the template has also written the whitespace that follows the closing tag.
        if prompt.rstrip().endswith(THINK_CLOSE):
            return "none"
        return "possible" if self._chat_format.has_reasoning else "none"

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
        if part == "reasoning" and not self._chat_format.has_reasoning:
            raise continuation_error(
                "it has only reasoning, and this model does not reason", "Give it some content."
            )

    def _render_unfinished(
        self,
        messages: JsonObjects,
        tools: JsonObjects | None,
        variables: dict[str, Any],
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
        if opens_reasoning(prompt):
            return prompt + reasoning
        if prompt.rstrip().endswith(THINK_CLOSE):
            raise continuation_error(
                "it has only reasoning, which is switched off", "Switch reasoning on."
            )
        return prompt + THINK_OPEN + reasoning

    @cached_property
    def _keeps_late_system_message(self) -> bool:
        """Probes the template, since some refuse or drop a system message that is not the first."""
        messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b"},
            {"role": "system", "content": _PROBE_TEXT},
            {"role": "user", "content": "c"},
        ]
        try:
            return _PROBE_TEXT in self._template.render(messages)
        except TemplateError:
            return False

    def _template_variables(self, request: ChatRequest) -> dict[str, Any]:
        reserved = RESERVED_VARIABLES & request.template_variables.keys()
        if reserved:
            param = f"chat_template_kwargs.{min(reserved)}"
            raise unsupported_error(param, "The server sets it, so remove it.")
        try:
            effort_variables = self._chat_format.nearest_effort_variables(request.reasoning_effort)
        except NtxError as error:
            raise RequestError(
                str(error), param="reasoning_effort", code="unsupported_parameter"
            ) from None
        return {**effort_variables, **request.template_variables}
