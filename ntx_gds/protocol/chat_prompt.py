"""Renders a chat request with the model's template."""

from functools import cached_property
from typing import Any

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.reasoning import CLOSE, opens_reasoning
from ntx_gds.chat.template import RESERVED_VARIABLES, Objects, TemplateError
from ntx_gds.errors import NtxError
from ntx_gds.protocol.answer_grammar import Reasoning
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.messages import for_template, system_first
from ntx_gds.protocol.openai.request import ChatRequest
from ntx_gds.protocol.openai.unsupported import unsupported
from ntx_gds.protocol.tools.formats import detect_format
from ntx_gds.protocol.tools.tool_choice import offers_tools
from ntx_gds.protocol.tools.tool_messages import with_past_calls, with_tools

_PROBE = "A later instruction."


class ChatPrompter:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._chat_format, self._template = chat_format, chat_format.template
        self.style = detect_format(chat_format.template)

    def prompt(self, request: ChatRequest) -> str:
        """Text for `Tokenizer.encode_with_breaks`."""
        messages, tools = self._messages(request), None
        if self.style and offers_tools(request):
            given = [tool.model_dump(exclude_unset=True) for tool in request.tools]
            messages, tools = with_tools(messages, given, self.style, self._template)
        try:
            return self._template.guarded(messages, tools, self._variables(request))
        except TemplateError as error:
            raise RequestError(
                f"The model's chat template {error.cause}. Change the messages, or use /v1/completions.",
                param="messages",
            ) from None

    def reasoning_after(self, prompt: str) -> Reasoning:
        if self._template.channels:
            return "channels"
        if opens_reasoning(prompt):
            return "open"
        if prompt.endswith(CLOSE):  # white space may follow, unless the template wrote it
            return "closed"
        return (
            "possible"
            if self._chat_format.reasons and not prompt.rstrip().endswith(CLOSE)
            else "none"
        )

    @cached_property
    def _keeps_late_system(self) -> bool:
        """Some templates refuse a system message that is not the first message, and some drop it."""
        turns = [("user", "a"), ("assistant", "b"), ("system", _PROBE), ("user", "c")]
        try:
            return _PROBE in self._template.render(
                [{"role": role, "content": text} for role, text in turns]
            )
        except TemplateError:
            return False

    def _messages(self, request: ChatRequest) -> Objects:
        messages = for_template(request.messages)
        if (
            any(message["role"] == "system" for message in messages[1:])
            and not self._keeps_late_system
        ):
            messages = system_first(messages)
        if self.style:
            return with_past_calls(messages, self.style, self._template)
        if "tool_calls" not in self._template.source and any(
            "tool_calls" in message for message in messages
        ):
            raise RequestError(
                "The messages hold tool calls, which this model's chat template would drop. Write them as text.",
                param="messages",
            )
        return messages

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES & request.chat_template_kwargs.keys():
            raise unsupported(
                f"chat_template_kwargs.{min(reserved)}", "The server sets it, so remove it."
            )
        try:
            return (
                self._chat_format.effort_variables(request.reasoning_effort)
                | request.chat_template_kwargs
            )
        except NtxError as error:
            raise RequestError(
                str(error), param="reasoning_effort", code="unsupported_parameter"
            ) from None
