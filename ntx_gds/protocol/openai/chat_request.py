"""These pydantic models validate a request to /v1/chat/completions, and make it neutral."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.chat_extensions import ChatExtensions
from ntx_gds.protocol.openai.messages import Content, MessageFields, to_messages
from ntx_gds.protocol.openai.request import ChoicesBody
from ntx_gds.protocol.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AnswerOptions,
    ChatRequest,
    Function,
    Message,
    ToolChoice,
)
from ntx_gds.protocol.validation.fields import Count, Fields, FunctionName, Items, NumTopLogprobs


def _normalize_tool_choice(value: Any) -> Any:
    """Turns each form of `tool_choice` into the form that `allowed_tools` has."""
    if value in ("none", "auto", "required"):
        return {"mode": value}
    choice_type = value.get("type") if isinstance(value, dict) else None
    if choice_type == "function" and "function" in value:
        return {"mode": "required", "tools": [value], "single": True}
    if choice_type == "allowed_tools" and "allowed_tools" in value:
        return value["allowed_tools"]
    raise ValueError(
        'it must be none, auto, required, or {"type": "function", "function": {"name": ...}}'
    )


class FunctionFields(Fields):
    """Describes a function that the model may call. `parameters` is a JSON schema."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_function(self) -> Function:
        return Function(
            name=self.name,
            description=self.description,
            parameters=self.parameters,
            strict=self.strict,
        )


class ToolFields(Fields):
    """Holds one item of `tools`."""

    type: Literal["function"]
    function: FunctionFields


class ToolChoiceFields(Fields):
    """Holds `tool_choice`, in whichever form it came."""

    mode: Literal["none", "auto", "required"]
    tools: Items[ToolFields] | None = None  # None allows all of the request's tools.
    single: bool = False  # The request named one function, which is to be called once.


_AnyToolChoice = Annotated[ToolChoiceFields, BeforeValidator(_normalize_tool_choice)]


class ChatBody(ChatExtensions, ChoicesBody):
    """Holds a request to /v1/chat/completions."""

    messages: Annotated[Items[MessageFields], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = None  # A bare line in a batch may have it here, as in Anthropic's API.
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    n_probs: NumTopLogprobs = 0  # This is llama.cpp's field for both.
    tools: Annotated[Items[ToolFields], Field(max_length=MAX_TOOLS)] = []
    tool_choice: _AnyToolChoice = ToolChoiceFields(mode="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def answer_options(self) -> AnswerOptions:
        if self.top_logprobs and not self.logprobs:
            message = "top_logprobs needs logprobs. Set logprobs to true."
            raise RequestError(message, param="top_logprobs")
        options = super().answer_options()
        max_tokens = self.max_completion_tokens or options.max_tokens
        top_logprobs = self.n_probs or self.top_logprobs
        return replace(options, max_tokens=max_tokens, top_logprobs=top_logprobs)

    def to_request(self) -> ChatRequest:
        """Returns the neutral request."""
        messages = to_messages(self.messages)
        if self.system:
            messages.insert(0, Message(role="system", content=self.system))
        return ChatRequest(
            messages=messages,
            options=self.answer_options(),
            tools=[tool.function.to_function() for tool in self.tools],
            tool_choice=self._to_tool_choice(),
            continues=self.continues(),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.max_reasoning_tokens(),
            template_variables=self.chat_template_kwargs,
        )

    def _to_tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        names = None
        if choice.tools is not None:
            names = [tool.function.name for tool in choice.tools]
        parallel = self.parallel_tool_calls and not choice.single
        return ToolChoice(mode=choice.mode, names=names, parallel=parallel)
